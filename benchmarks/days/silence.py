"""Days of hangs, long answers and endpoints that come and go."""
