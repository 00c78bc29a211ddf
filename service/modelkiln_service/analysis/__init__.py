"""Spec -> Plan: expand blocks, order each graph, infer and check every node."""

from modelkiln_service.analysis.context import TooCostly
from modelkiln_service.analysis.model import Analysis, Options, analyse

__all__ = ["Analysis", "Options", "TooCostly", "analyse"]
