"""Verification of a TorchScript file that holds a plugin: which samples it is run on, and which layer is at fault.

A plugin's code may script and then fail when called, and a trace may hold only for inputs like its example.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from modelkiln_service.backends.module import lookup
from modelkiln_service.backends.verification.comparison import references
from modelkiln_service.backends.verification.samples import (
    Sample,
    SampleKind,
    extreme_samples,
    ordinary_sample,
    varied_sample,
)
from modelkiln_service.backends.verification.sizes import Sizes, largest_tensor, least_sizes, spelled, typical_sizes
from modelkiln_service.plan.model import Layer, Placed, Plan
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.shapes import evaluate
from modelkiln_service.shapes.costs import rewrite

_LARGE_SIZES = (33, 129, 513, 1025)
_MOST_MACS = 4 * 10**9
_MOST_ELEMENTS = 1 << 22
"""A large size is tried only while a call stays within this and `_MOST_MACS`."""


def tolerance(dtype: torch.dtype, largest: float) -> float:
    """The file calls the kernels that the model calls, so the two differ little."""
    return max(1e-4, 4 * torch.finfo(dtype).eps) * largest


def samples_for(plan: Plan, model: nn.Module) -> Iterator[Sample]:
    """The first is the example to trace with."""
    typical = typical_sizes(plan)
    # Zero suits tokens and masks, but not lengths.
    examples = [ordinary_sample(plan, typical, integer) for integer in (0, 1)]
    has_integers = any(tensor.dtype.is_integer for tensor in plan.inputs.values())
    integer = int(has_integers and not any(references(examples[:1], model, tolerance)))
    yield (example := examples[integer])
    for sizes, symbol in _other_sizes(plan, typical):
        where = f"at other sizes, such as {spelled(sizes)}"
        yield ordinary_sample(plan, sizes, integer)._replace(kind=SampleKind.SIZE, where=where, symbol=symbol)
    if has_integers:
        yield examples[1 - integer]._replace(where="on other data")
    yield varied_sample(plan, typical)
    yield example._replace(where="on a second call", calls=2)
    if any(optional := [tensor.optional for tensor in plan.inputs.values()]):
        inputs = [None if omitted else each for each, omitted in zip(example.inputs, optional, strict=True)]
        yield Sample(SampleKind.OPTIONAL, typical, inputs, "without its optional inputs")
    yield from extreme_samples(plan, typical).values()


def first_wrong_layer(file: nn.Module, model: nn.Module, sample: Sample, plan: Plan) -> Placed | None:
    """Calls each plugin of a scripted file with the arguments that the eager model gives the same plugin."""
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
        with suppress(Exception):
            sample.run(model, model)
    return next(iter(wrong or plugins), None)


def describe(error: Exception) -> str:
    """An error of the TorchScript interpreter, without the traceback that it puts before the message."""
    last_line = re.sub(r"^[\w.]+Error: ", "", str(error).strip().rpartition("\n")[2])
    return summary(RuntimeError(last_line)).removeprefix("RuntimeError: ")


def _other_sizes(plan: Plan, typical: Sizes) -> Iterator[tuple[Sizes, str]]:
    candidates = [
        (plan.constraints.example({**typical, symbol: floor}), symbol, floor in _LARGE_SIZES)
        for symbol, size in typical.items()
        for floor in (1, size + 1, 3 * size + 2, *(large for large in _LARGE_SIZES if large > 3 * size + 2))
    ]
    seen = {_shapes(plan, typical)}
    for sizes, symbol, is_large in [*candidates, (least_sizes(plan.constraints), "", False)]:
        if (shapes := _shapes(plan, sizes)) not in seen and (not is_large or _is_affordable(plan, sizes)):
            seen.add(shapes)
            yield sizes, symbol


def _shapes(plan: Plan, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for tensor in plan.inputs.values() for size in tensor.shape)


def _is_affordable(plan: Plan, sizes: Sizes) -> bool:
    macs = rewrite(plan.root.totals.macs, lambda size: evaluate(size, sizes), plan.constraints)
    return largest_tensor(plan, sizes) <= _MOST_ELEMENTS and isinstance(macs, int) and macs <= _MOST_MACS
