"""Fillers that read a checkpoint on this machine, and the check of its values that the server could not make."""

from __future__ import annotations

import numpy as np

from modelkiln.checkpoints.local_files import LocalFiles
from modelkiln.report_data import Diagnostic
from modelkiln.text import plural
from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, scratch
from modelkiln.weights.expressions import Expression, Stored, walk
from modelkiln.weights.recipe import RecipeTensor

_RANGES = ("float16", "bfloat16", "float32", "float64")
"""Each holds larger numbers than those before it."""
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}
_MOST_NAMED = 8


class LocalReading:
    """One call's fillers. It notes the tensors in which a finite value became infinite."""

    def __init__(self, files: LocalFiles) -> None:
        self._files = files
        self._overflowed: dict[str, str] = {}

    def filler(self, tensor: RecipeTensor, box: Box) -> Filler:
        filler = tensor.filler(self._files.reader, box)
        if not _may_overflow(tensor):
            return filler
        exact = tensor._replace(dtype="float64", copies=()).filler(self._files.reader)

        def fill(runs: Runs, out: Array) -> None:
            filler(runs, out)
            if tensor.name not in self._overflowed and (infinite := _infinities(out, tensor.dtype)) is not None:
                exact(runs, values := np.empty(len(out), STORAGE["float64"]))
                if np.isfinite(values[infinite]).any():
                    self._overflowed[tensor.name] = tensor.dtype

        return fill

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
    if tensor.dtype not in _INFINITY_BITS or not isinstance(source, Stored | Expression):
        return False
    dtypes = {source.dtype} if isinstance(source, Stored) else {each.dtype for each in walk(source)}
    return not dtypes.isdisjoint(_RANGES[_RANGES.index(tensor.dtype) + 1 :])


def _infinities(elements: Array, dtype: str) -> Array | None:
    """A mask of them, if there may be any. By their bits, since NumPy is slow in float16, and has no bfloat16."""
    bits = elements.view(f"<u{elements.itemsize}")
    sizes = np.bitwise_and(bits, np.iinfo(bits.dtype).max >> 1, out=scratch(f"sizes of {dtype}", len(bits), bits.dtype))
    return sizes == _INFINITY_BITS[dtype] if sizes.max(initial=0) >= _INFINITY_BITS[dtype] else None
