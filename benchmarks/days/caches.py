"""Days on which the prefix cache decides the speed or the bill."""
