"""How many tokens a call will use, how a provider counts them, and what its cache holds."""
