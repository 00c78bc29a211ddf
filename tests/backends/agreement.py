"""Compares a model's file with the eager module, element by element, at several sizes and magnitudes."""

import copy
import math

import torch

from modelkiln.torch_compat import optimized_execution
from tests.backends.support import LOADERS, build, eager, unexported_sizes

MAGNITUDES = {"ordinary": 1, "zero": 0, "small": 1e-6, "tiny": 1e-25, "large": 40, "larger": 1e4, "huge": 1e25}
_NUDGES = 4


def sizes_to_try(plan):
    """The least, small ones other than those exported with, and one past torch's threshold of 25 rows."""
    first, *_ = least = [*unexported_sizes(plan)]
    longest = [name for name in first if name in ("T", "B")]
    return least + [plan.constraints.example(least[1] | {name: 27}) for name in longest]


def faults(plan, format_name, folder, inputs_at, allowance=lambda output, kind: 0, *, floor=2e-6):
    """The build's warnings, and a line for each output and kind of input that the file gets wrong.

    `inputs_at(sizes, magnitude)` gives the model's inputs, and `allowance(output, kind)` a known absolute error.
    A sum that cancels is only as exact as its terms, so an element may also be off by `floor` of the output's largest.
    """
    path, warnings = build(plan, format_name, folder)
    file, model = LOADERS[format_name](path), eager(plan, folder)
    precise = copy.deepcopy(model).double()
    found = {warning.message: "" for warning in warnings}
    for sizes in sizes_to_try(plan):
        for kind, magnitude in MAGNITUDES.items():
            inputs = inputs_at(sizes, magnitude)
            results, expected = _run(file, inputs), _run(model, inputs)
            if all(_fault(*pair, 0, floor) is None for pair in zip(results, expected, strict=True)):
                continue
            slack = _slack(model, precise, inputs, expected)
            for name, actual, wanted, allowed in zip(plan.outputs, results, expected, slack, strict=True):
                if fault := _fault(actual, wanted, allowed + allowance(name, kind), floor):
                    found.setdefault(f"{name}, on {kind} inputs", f": {fault} at {list(sizes.values())}")
    return [what + detail for what, detail in found.items()]


def _run(model, inputs):
    with torch.no_grad(), optimized_execution(False):
        torch.manual_seed(0)
        results = model(*(tensor.clone() for tensor in inputs))
    return [results] if isinstance(results, torch.Tensor) else results


def _gap(one, other):
    """Zero between equal infinities and between NaNs, and infinite between those and anything else."""
    one, other = one.double(), other.double()
    same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(same, 0, (one - other).abs().nan_to_num(math.inf, math.inf))


def _slack(model, precise, inputs, expected):
    """How far torch itself is from each result: in double precision, and with inputs a few roundings away."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor):
        is_probability = tensor.min() >= 0 and tensor.max() <= 1 if tensor.numel() else False
        moved = tensor * (1 + 1e-6 * torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype))
        return moved.clamp_max(1) if is_probability else moved

    others = [_run(precise, [each.double() if each.is_floating_point() else each for each in inputs])]
    others += [_run(model, [nudged(x) if x.is_floating_point() else x for x in inputs]) for _ in range(_NUDGES)]
    return [
        8 * torch.stack([_gap(other, wanted) for other in alternatives]).amax(0)
        for wanted, *alternatives in zip(expected, *others, strict=True)
    ]


def _fault(actual, wanted, slack, floor):
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return f"{actual.dtype}{list(actual.shape)} for {wanted.dtype}{list(wanted.shape)}"
    size = wanted.double().nan_to_num(0, 0, 0).abs()
    if wanted.numel() and wanted.is_floating_point():
        slack = slack + 1e-4 * size + floor * size.max() + 1e-37
    wrong = _gap(actual, wanted) > slack
    return f"{actual[wrong][0].item():.7g} for {wanted[wrong][0].item():.7g}" if wrong.any() else None
