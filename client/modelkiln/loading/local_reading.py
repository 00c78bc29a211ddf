"""Fillers that read a checkpoint on this machine, and the check of its values that the server could not make."""

from __future__ import annotations

from functools import partial

from modelkiln.checkpoints.local_files import LocalFiles
from modelkiln.report_data import Diagnostic
from modelkiln.text import plural
from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import Filler
from modelkiln.weights.expressions import Expression, Stored, walk
from modelkiln.weights.overflow import INFINITY_BITS, watched
from modelkiln.weights.recipe import RecipeTensor

_RANGES = ("float16", "bfloat16", "float32", "float64")
"""Each holds larger numbers than those before it."""
_MOST_NAMED = 8


class LocalReading:
    """Reads local checkpoint files for one call, and notes the tensors in which a finite value became infinite."""

    def __init__(self, files: LocalFiles) -> None:
        self._files = files
        self._overflowed: dict[str, str] = {}

    def filler(self, tensor: RecipeTensor, box: Box) -> Filler:
        filler = tensor.filler(self._files.reader, box)
        if not _may_overflow(tensor):
            return filler
        exact = tensor._replace(dtype="float64", copies=()).filler(self._files.reader)
        note = partial(self._overflowed.setdefault, tensor.name, tensor.dtype)
        return watched(filler, tensor.dtype, exact, "float64", note)

    def warning(self) -> Diagnostic | None:
        if not (names := sorted(self._overflowed)):
            return None
        listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
        message = (
            f"the checkpoint has values too large for {self._overflowed[names[0]]}, which became infinite, "
            f"in {plural(len(names), 'tensor')}: {listed}"
        )
        return Diagnostic("warning", "checkpoint-overflow", message, hint="load it in the checkpoint's own dtype")


def _may_overflow(tensor: RecipeTensor) -> bool:
    source = tensor.source
    if tensor.dtype not in INFINITY_BITS or not isinstance(source, Stored | Expression):
        return False
    dtypes = {source.dtype} if isinstance(source, Stored) else {each.dtype for each in walk(source)}
    return not dtypes.isdisjoint(_RANGES[_RANGES.index(tensor.dtype) + 1 :])
