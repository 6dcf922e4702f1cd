"""Days on which people wait behind a backlog, or tasks compete."""
