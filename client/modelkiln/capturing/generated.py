"""Lets a module that modelkiln generated be captured: each helper in its model.py is recorded as the formula it is for.

Those that are not listed are plain torch with no loop and no branch on data, and are traced like any other code.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import handle_torch_function, has_torch_function

from modelkiln.capturing.calls import TorchCall
from modelkiln.capturing.steps import Choice, ModuleCall, Obstacle, all_steps
from modelkiln.loading.source import is_generated

# Each helper, its formula function, and how many arguments go by position. The rest have the formula's names.
_FORMULAS = {
    "_attention": ("attention", 3),
    "_combine": ("combine", 3),
    "_dispatch": ("dispatch", 3),
    "_drop_path": ("drop_path", 2),
    "_gated_delta_rule": ("gated_delta_rule", 5),
    "_grouped_mm": ("grouped_mm", 3),
    "_mamba2_scan": ("mamba2_scan", 5),
    "_rope": ("rope", 2),
    "_rotate": ("rope", 3),
    "_segment_softmax": ("segment_softmax", 3),
    "_with_self_loops": ("with_self_loops", 2),
}
_INFERRED = frozenset(["partial"])
# For the helpers that need values to run: code that gives a result of the right type.
_SHAPED: dict[str, Callable[..., torch.Tensor]] = {
    "_grouped_mm": lambda rows, weights, *_, **__: rows @ weights[0],
    "_with_self_loops": lambda edge_index, n: edge_index.new_empty(2, edge_index.size(1) + n),
}


@dataclass(frozen=True, slots=True)
class FormulaFunction:
    """Stands in a helper's place, and reaches the tracer as one call."""

    helper: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args[:1]):
            return handle_torch_function(self, args[:1], *args, **kwargs)
        return self.helper(*args, **kwargs)

    @property
    def shaped(self) -> Callable[..., Any]:
        return _SHAPED.get(self.helper.__name__, self.helper)

    def spelled(self, args: Sequence[Any], kwargs: dict[str, Any]) -> TorchCall:
        name, count = _FORMULAS[self.helper.__name__]
        given = list(inspect.signature(self.helper).bind(*args, **kwargs).arguments.items())
        keywords = {key: each for key, each in given[count:] if each is not None and key not in _INFERRED}
        return TorchCall(name, [each for _, each in given[:count]], keywords, self.helper)


@contextmanager
def helpers_as_formulas(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in filter(is_generated, {kind.__module__ for each in modules for kind in type(each).__mro__}):
            names = vars(sys.modules[file])
            helpers = {
                name: names[name] for name in _FORMULAS if getattr(names.get(name), "__globals__", None) is names
            }
            stack.enter_context(patch.dict(names, {name: FormulaFunction(each) for name, each in helpers.items()}))
        yield


def settle_dropout(root: ModuleCall) -> None:
    """The helper is given 0 in eval mode, and the formula `attention` sees to that itself."""
    for step in (step for step in all_steps(root) if step.name == "attention"):
        match step.kwargs.get("dropout_p", 0):
            case Choice(probability, 0):
                step.kwargs["dropout_p"] = probability
            case other if other != 0:
                step.obstacle = Obstacle(step.place, "has attention whose dropout stays on in eval mode")
