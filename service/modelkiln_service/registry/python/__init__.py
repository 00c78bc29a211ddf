"""Components that are somebody's Python class. What they give and hold is found by running them, and remembered."""
