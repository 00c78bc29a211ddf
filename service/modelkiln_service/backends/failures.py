"""The mapping of an exception inside torch to the node of the spec that caused it, and to a one-line reason."""

from __future__ import annotations

import re
from collections.abc import Iterator
from traceback import walk_tb

from torch import fx, nn

from modelkiln_service.backends.locating import NodeLocator
from modelkiln_service.backends.module import SOURCE_FILE
from modelkiln_service.plan.model import Placed, Plan
from modelkiln_service.registry.error_summary import summary

_FORWARD_LINES = re.compile(rf'File "{SOURCE_FILE}", line (\d+), in forward')


def root_cause(error: BaseException) -> str:
    """The innermost error, in a line. Torch wraps it in others that say which of its stages it passed through."""
    *_, cause = causes(error)
    return summary(cause)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def blame(error: BaseException, model: nn.Module, plan: Plan) -> Placed | None:
    """The node that was running when the error was raised, or whose recorded operation was being worked on."""
    keys = {id(module): key for key, module in model.named_modules()}
    key = line = None
    for cause in causes(error):
        for frame, frame_line in walk_tb(cause.__traceback__):
            if id(running := frame.f_locals.get("self")) in keys:
                key = keys[id(running)]
                if frame.f_code.co_filename == SOURCE_FILE and frame.f_code.co_name == "forward":
                    line = frame_line
            elif isinstance(operation := frame.f_locals.get("node"), fx.Node) and operation.stack_trace:
                key, _ = [("", None), *operation.meta.get("nn_module_stack", {}).values()][-1]
                line = next(map(int, reversed(_FORWARD_LINES.findall(operation.stack_trace))), None)
    if key is None:
        return None
    path = NodeLocator(plan).path_at(key, line)
    return next((placed for placed in plan.walk() if placed.path == path), None)
