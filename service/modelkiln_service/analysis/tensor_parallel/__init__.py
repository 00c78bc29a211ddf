"""Resolves a model's tensor-parallel plan, and checks that every node is right on the shards that it is given."""
