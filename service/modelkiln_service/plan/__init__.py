"""The Plan, which analysis produces, and its views: the digest, the outline and the flat graph."""
