"""Trial calls of a TorchScript file that holds a plugin, each compared with the eager model.

A plugin's code may script and then fail when called, and a trace may hold only for inputs like its example.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkiln_service.backends.examples import (
    example_inputs,
    extreme_inputs,
    largest_tensor,
    least_sizes,
    results_of,
    spelled,
    typical_sizes,
    varied_inputs,
)
from modelkiln_service.backends.module import lookup
from modelkiln_service.plan.model import Layer, Placed, Plan
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.shapes import evaluate
from modelkiln_service.shapes.costs import rewrite

_LARGE_SIZES = (33, 129, 513, 1025)
_MOST_MACS = 4 * 10**9
_MOST_ELEMENTS = 1 << 22
"""A large size is tried only while a call stays within this and `_MOST_MACS`."""
_TOLERANCE = 1e-4
"""Of an output's largest value. The file calls the kernels that the model calls, so the two differ little."""


class Kind(Enum):
    DATA = auto()
    EXTREME = auto()
    OPTIONAL = auto()
    SIZE = auto()


class Trial(NamedTuple):
    kind: Kind
    sizes: Mapping[str, int]
    inputs: tuple[Tensor | None, ...]
    where: str
    """Continues "the file is wrong ..."."""
    symbol: str = ""
    """The one that was moved from its typical size."""
    calls: int = 1

    def arguments(self) -> tuple[Tensor | None, ...]:
        """Copies, since a model may write to its inputs."""
        return tuple(None if tensor is None else tensor.clone() for tensor in self.inputs)

    def run(self, module: nn.Module) -> Sequence[Tensor]:
        return results_of(lambda: [module(*self.arguments()) for _ in range(self.calls)][-1], module, ())


class Outcome(NamedTuple):
    trial: Trial
    is_right: bool
    error: str = ""
    """What the file raised, if it did."""


def trials(plan: Plan, model: nn.Module) -> Iterator[Trial]:
    """The first is the example to trace with."""
    typical = typical_sizes(plan)
    # Zero suits tokens and masks, but not lengths.
    examples = [Trial(Kind.DATA, typical, example_inputs(plan, typical, n), "on ordinary data") for n in (0, 1)]
    has_integers = any(tensor.dtype.is_integer for tensor in plan.inputs.values())
    integer = int(has_integers and _expected(model, examples[0]) is None)
    yield (example := examples[integer])
    for sizes, symbol in _other_sizes(plan, typical):
        where = f"at other sizes, such as {spelled(sizes)}"
        yield Trial(Kind.SIZE, sizes, example_inputs(plan, sizes, integer), where, symbol)
    if has_integers:
        yield examples[1 - integer]._replace(where="on other data")
    yield Trial(Kind.DATA, typical, varied_inputs(plan, typical), "on other data")
    yield example._replace(where="on a second call", calls=2)
    if any(optional := [tensor.optional for tensor in plan.inputs.values()]):
        inputs = tuple(None if omitted else each for each, omitted in zip(example.inputs, optional, strict=True))
        yield Trial(Kind.OPTIONAL, typical, inputs, "without its optional inputs")
    for magnitude, inputs in extreme_inputs(plan, typical).items():
        yield Trial(Kind.EXTREME, typical, inputs, f"on {magnitude} values")


def compare(file: nn.Module, model: nn.Module, tried: Sequence[Trial]) -> Iterator[Outcome]:
    return filter(None, (outcome(trial, lambda each: each.run(file), model) for trial in tried))


def first_wrong_layer(file: nn.Module, model: nn.Module, trial: Trial, plan: Plan) -> Placed | None:
    """Calls each plugin of a scripted file with what the model gives its own."""
    wrong: list[Placed] = []

    def check(placed: Placed, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        try:
            torch.testing.assert_close(lookup(file, placed.key)(*args, **kwargs), result, equal_nan=True)
        except Exception:
            wrong.append(placed)

    modules = dict(model.named_modules())
    plugins = [each for each in plan.walk() if isinstance(each.operation, Layer) and each.operation.component.plugin()]
    with ExitStack() as hooks:
        for placed in (each for each in plugins if each.key in modules):
            hooks.enter_context(modules[placed.key].register_forward_hook(partial(check, placed), with_kwargs=True))
        _expected(model, trial)
    return next(iter(wrong or plugins), None)


def outcome(trial: Trial, file: Callable[[Trial], Sequence[Tensor]], model: nn.Module) -> Outcome | None:
    """None where the model itself refuses the inputs, as batch norm does a batch of one while training."""
    if (expected := _expected(model, trial)) is None:
        return None
    try:
        actual = file(trial)
    except Exception as error:
        # The interpreter puts its traceback before the message.
        last_line = re.sub(r"^[\w.]+Error: ", "", str(error).strip().rpartition("\n")[2])
        return Outcome(trial, False, summary(RuntimeError(last_line)).removeprefix("RuntimeError: "))
    return Outcome(trial, len(actual) == len(expected) and all(map(_is_close, actual, expected)))


def _expected(model: nn.Module, trial: Trial) -> Sequence[Tensor] | None:
    try:
        return trial.run(model)
    except Exception:
        return None


def _other_sizes(plan: Plan, typical: Mapping[str, int]) -> Iterator[tuple[Mapping[str, int], str]]:
    candidates = [
        (plan.constraints.example({**typical, symbol: floor}), symbol, floor in _LARGE_SIZES)
        for symbol, size in typical.items()
        for floor in (1, size + 1, 3 * size + 2, *(large for large in _LARGE_SIZES if large > 3 * size + 2))
    ]
    seen = {_shapes(plan, typical)}
    for sizes, symbol, is_large in [*candidates, (least_sizes(plan), "", False)]:
        if (shapes := _shapes(plan, sizes)) not in seen and (not is_large or _is_cheap(plan, sizes)):
            seen.add(shapes)
            yield sizes, symbol


def _shapes(plan: Plan, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for tensor in plan.inputs.values() for size in tensor.shape)


def _is_cheap(plan: Plan, sizes: Mapping[str, int]) -> bool:
    macs = rewrite(plan.root.totals.macs, lambda size: evaluate(size, sizes), plan.constraints)
    return largest_tensor(plan, sizes) <= _MOST_ELEMENTS and isinstance(macs, int) and macs <= _MOST_MACS


def _is_close(actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    scale = expected.abs().nan_to_num(0, 0, 0).max().item()
    tolerance = max(_TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
