"""Computed tensors: runs an initialiser's formula, or `orthogonal`, in torch. Only a build worker imports this."""

import math

import torch

from modelkiln_service.catalog.initialisers import Computed
from modelkiln_service.diagnostics import Code, DiagnosticError, Problem
from modelkiln_service.plan.model import Tensor
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.probe import runner


def compute(tensor: Tensor, seed: int) -> torch.Tensor:
    """The values, in the tensor's shape and dtype. Raises `DiagnosticError` for what only running the code can show."""
    initialiser = tensor.weight.initialiser
    assert isinstance(initialiser, Computed)
    names: dict[str, object] = {"F": torch.nn.functional, "math": math, "Tensor": torch.Tensor}
    try:
        with runner.seeded(seed):
            for name, value in initialiser.steps:
                names[name] = runner.evaluated(value, **names)
            exact: torch.Tensor = runner.evaluated(initialiser.code, **names)
    except (RuntimeError, IndexError, ValueError) as error:
        raise _failure(tensor, f"fails: {summary(error)}") from None
    values = exact.to(getattr(torch, tensor.dtype))
    if exact.isnan().any():
        raise _failure(tensor, "gives NaN", "look for a logarithm or a root of a negative number, or for 0 / 0")
    lost = values.isinf() & exact.isfinite() if tensor.dtype.is_floating else values.long() != exact.long()
    if lost.any():
        raise _failure(
            tensor, f"gives {exact[lost][0].item():g}, which {tensor.dtype} cannot hold", "use a wider dtype"
        )
    return values.expand(tensor.weight.shape)


def _failure(tensor: Tensor, what: str, hint: str = "") -> DiagnosticError:
    problem = Problem(
        Code.INVALID_INIT, f"cannot initialise {tensor.weight.name or 'its tensor'}: its init {what}", hint
    )
    return problem.in_build_of(tensor.owner.path, tensor.owner.step.node.origin)
