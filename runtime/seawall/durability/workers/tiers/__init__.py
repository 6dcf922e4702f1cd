"""Jobs that have a `within`: choosing their tier, and taking them through a batch API or flex."""
