"""Tables: their rows become prompts, and the answers become columns beside them."""
