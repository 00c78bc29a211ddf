"""Shape rules that a layer and the formula function for the same operation share."""
