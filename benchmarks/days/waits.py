"""Days on which a wait may buy nothing."""
