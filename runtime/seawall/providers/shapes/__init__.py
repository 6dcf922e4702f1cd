"""Python types as JSON schemas, and JSON as values of those types, for tools and for answers."""
