"""A spec in each format, holding the weights of a module of transformers, and the comparison of the two."""

import pytest
import torch

from modelkiln_service.backends.job import BuildJob
from modelkiln_service.backends.module import make_weights
from modelkiln_service.limits import Limits
from tests.backends.support import LOADERS, build, eager

FORMATS = ["python", "torchscript", *(pytest.param(name, marks=pytest.mark.integration) for name in ("pt2", "onnx"))]


def opened(plan, format_name, folder):
    """The file as its own loader gives it. Its build must have had nothing to warn of."""
    if format_name == "python":
        return eager(plan, folder)
    path, warnings = build(plan, format_name, folder)
    assert [warning.message for warning in warnings] == []
    return LOADERS[format_name](path)


def give_weights(module, plan):
    """Loads the plan's seeded weights into a module of transformers, whose keys must be just the same."""
    weights, _ = make_weights(BuildJob(plan, Limits()))
    module.load_state_dict({key: weights[t.name] for t in plan.tensors for key in (t.name, *t.aliases)})
    return module


def assert_matches(ours, inputs, theirs, expected, source=None, tolerance=2e-5):
    """Our first result is `expected`. Where there is autograd, so are the gradients, of weights and of `source`."""
    trains = isinstance(ours, torch.nn.Module)
    inputs = [each.detach().requires_grad_(trains and each is source) for each in inputs]
    # TorchScript optimises a graph, and derives its backward, on the calls after the first.
    *_, actual = (ours(*inputs) for _ in range(3 if isinstance(ours, torch.jit.ScriptModule) else 1))
    actual = actual if isinstance(actual, torch.Tensor) else actual[0]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    if not trains:
        return
    slope, own, wanted = torch.randn_like(expected), dict(ours.named_parameters()), dict(theirs.named_parameters())
    if source is not None:
        own["input"], wanted["input"] = next(each for each in inputs if each.requires_grad), source
    gradients = [
        dict(zip(wanted, torch.autograd.grad(result, [tensors[key] for key in wanted], slope), strict=True))
        for result, tensors in ((actual, own), (expected, wanted))
    ]
    for key, gradient in gradients[1].items():
        scale = max(gradient.abs().max().item(), 1)
        torch.testing.assert_close({key: gradients[0][key]}, {key: gradient}, rtol=0, atol=5 * tolerance * scale)
