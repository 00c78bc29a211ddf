"""Components that are Python classes. Their shapes and weights are found by probing, and cached."""
