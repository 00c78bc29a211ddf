"""Report: what `Client.validate` returns. It adds notebook display to report_data.py, which drawing/ reads."""

from dataclasses import dataclass

from modelkiln.errors import LoadError
from modelkiln.report_data import Diagnostic, Edge, NodeInfo, ReportData, Size, TensorInfo

__all__ = ["Diagnostic", "Edge", "NodeInfo", "Report", "Size", "TensorInfo"]


@dataclass(frozen=True)
class Report(ReportData):
    """If `valid`, the model runs on any input that has the shapes of `inputs` and meets `constraints`."""

    def _repr_html_(self) -> str | None:
        """In a notebook, the model's graph; or the plain repr, where the `draw` extra is not installed."""
        try:
            from modelkiln.drawing import to_frame

            return to_frame(self)
        except LoadError:
            return None
