"""Days on which streams break part way."""
