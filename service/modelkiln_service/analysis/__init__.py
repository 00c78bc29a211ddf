"""Analysis, from Spec to Plan: expands blocks, orders each graph, and infers and checks every node."""

from modelkiln_service.analysis.context import TooCostly
from modelkiln_service.analysis.model import Analysis, Options, analyse

__all__ = ["Analysis", "Options", "TooCostly", "analyse"]
