"""Differences between two modules' state dicts, and between the tensors that they compute."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from modelkiln.capturing.comparison.runs import Run, Tensors
from modelkiln.requests import dtype_name

_NOISE_FACTOR = 8
"""How many times its own response to rounding a tensor may be off by."""
_SMALL_GRADIENT = 1e-2
"""Of the largest. A gradient that is zero in theory, such as that of attention's key bias, is all rounding error."""


def type_of(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def unlike(what: str, original: Mapping[str, str], compiled: Mapping[str, str]) -> Iterator[str]:
    for name in {**original, **compiled}:
        if (ours := original.get(name, "absent")) != (theirs := compiled.get(name, "absent")):
            yield f"{what} {name} is {ours} in the original, and {theirs} in the spec"


def described_state(module: nn.Module) -> dict[str, str]:
    """Each key's kind and type, and the key that it is tied to."""
    state = module.state_dict(keep_vars=True)
    owners = {id(state[key]): key for key in sorted(state, reverse=True)}
    described = {}
    for key, each in state.items():
        kind = "buffer" if not isinstance(each, nn.Parameter) else "frozen " * (not each.requires_grad) + "parameter"
        tie = f" tied to {owners[id(each)]}" * (owners[id(each)] != key)
        described[key] = f"a {kind} of {type_of(each)}{tie}" if isinstance(each, Tensor) else "extra state"
    return described


def unlike_types(original: Run, compiled: Run) -> Iterator[str]:
    ours, theirs = ({name: type_of(each) for name, each in run.outputs.items()} for run in (original, compiled))
    yield from unlike("output", ours, theirs)
    if original.gradients and not compiled.gradients:
        yield "the backward pass fails in the spec, and not in the original"


def unlike_values(original: Run, compiled: Run, tolerance: float, jittered: Run | None = None) -> Iterator[str]:
    """`tolerance` is relative to a tensor's largest element. `jittered` is the original with rounding errors added."""
    for what, field in (("output", "outputs"), ("buffer", "buffers"), ("the gradient of", "gradients")):
        ours, theirs = getattr(original, field), getattr(compiled, field)
        noisy: Tensors = getattr(jittered, field, ours)
        least = _SMALL_GRADIENT * max(map(_largest, ours.values()), default=0) if field == "gradients" else 0
        for name in [name for name in ours if name in theirs]:
            expected, actual = _widened(ours[name]), _widened(theirs[name])
            if ours[name].is_floating_point() or ours[name].is_complex():
                noise = _largest(_widened(noisy.get(name, expected)) - expected)
                allowed = tolerance * max(_largest(expected), least) + _NOISE_FACTOR * noise
                wrong = ~torch.isclose(actual, expected, rtol=tolerance, atol=allowed, equal_nan=True)
            else:
                wrong = ours[name] != theirs[name]
            if wrong.any():
                at = (actual - expected).abs().nan_to_num(torch.inf).where(wrong, -1).argmax()
                yield (
                    f"{what} {name} differs in {int(wrong.sum()):,} of {wrong.numel():,} elements: "
                    f"{expected.flatten()[at]:.7g} in the original is {actual.flatten()[at]:.7g} in the spec"
                )


def _widened(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()


def _largest(tensor: Tensor) -> float:
    """Ignores NaN, and the huge values that stand for infinity in masked scores."""
    sizes = tensor.abs().double()
    return float(sizes.where(sizes < 1e30, 0).max()) if tensor.numel() else 0.0
