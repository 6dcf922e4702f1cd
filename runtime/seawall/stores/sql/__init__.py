"""The logic of the SQL stores, written once. `sqlite/` and `postgres/` supply the connections."""
