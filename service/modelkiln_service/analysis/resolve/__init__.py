"""Name resolution: what a type, a param, a size name, a path pattern or a role refers to."""
