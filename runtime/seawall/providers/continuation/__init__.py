"""Going on with an answer whose stream broke: what to ask, and how to join what comes."""
