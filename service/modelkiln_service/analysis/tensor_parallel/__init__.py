"""Resolves a model's tensor-parallel plan, and checks that every node is right on the shards that it is given."""

from modelkiln_service.analysis.tensor_parallel.check import check_plan, parallel_plan

__all__ = ["check_plan", "parallel_plan"]
