"""The buffers that a module reads only in float32, such as rotary frequencies, which half precision would spoil."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from modelkiln_service.capture.step_text import values_read
from modelkiln_service.capture.trace import CallRecord, StepRecord, Trace

_WIDENS = re.compile(r"Tensor\.(float\(\w+|to\(\w+, float32)\)")
_REARRANGES = re.compile(
    r"\w+\[[^tw]*\]|(Tensor|torch)\.(expand|unsqueeze|view|reshape|contiguous|clone|detach)\([^tw]*[tw]\d+[^tw]*\)"
)


def read_in_float32(trace: Trace) -> set[str]:
    """The names of the non-persistent buffers that are read only in float32."""
    unsaved = (index for index, each in enumerate(trace.tensors) if each.kind == "buffer" and not each.persistent)
    buffers = {name: name for name in (f"w{index}" for index in unsaved)}
    """For each view of one, the buffer."""
    found = set(buffers)
    for step in _steps(trace.steps) if buffers else ():
        for name in values_read(step.expr):
            if name in buffers and _REARRANGES.fullmatch(step.expr):
                buffers |= dict.fromkeys(step.results, buffers[name])
            elif name in buffers and step.types and not _WIDENS.fullmatch(step.expr):
                found.discard(buffers[name])
    return found - {buffers.get(name) for name in trace.outputs.values()}


def _steps(steps: Sequence[StepRecord | CallRecord]) -> Iterator[StepRecord]:
    for step in steps:
        yield from _steps(step.steps) if isinstance(step, CallRecord) else [step]
