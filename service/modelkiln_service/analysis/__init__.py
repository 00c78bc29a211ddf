"""Spec -> Plan: expand blocks, order each graph, infer and check every node."""

from modelkiln_service.analysis.model import Analysis, Options, analyse
from modelkiln_service.analysis.run import TooCostly

__all__ = ["Analysis", "Options", "TooCostly", "analyse"]
