"""What a formula says of its gradient, against autograd: where it goes, and where backward raises."""

import random
import re

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Problem
from tests.formulas.cases import TEMPLATES, fill, tensors_like
from tests.formulas.test_against_torch import block_of, run


def check(text, shapes):
    """Whether the formula was accepted, after checking its gradients."""
    tensors = tensors_like(shapes, [torch.float32] * 3)
    tensors = {name: tensor for name, tensor in tensors.items() if name == "x" or re.search(rf"\b{name}\b", text)}
    block = block_of(tensors, symbolic=False)
    try:
        formula = block.bind(text)
    except Problem:
        return False
    module, (flow, *_) = block.module(formula), formula.flows
    for trained in (name for name in formula.operands if tensors[name].is_floating_point()):
        operands = [tensors[name].clone().requires_grad_(name == trained) for name in formula.operands]
        result = run(module, *operands)
        result = result if isinstance(result, torch.Tensor) else result[0]
        assert result.requires_grad == ((trained, None) in flow), (text, trained)
        if result.requires_grad:
            try:
                result.sum().backward()
                fails = text.startswith(("var", "std")) and bool(result.isnan().all())
            except RuntimeError:
                fails = True
            assert fails == any(gap for name, gap in flow if name == trained), (text, trained, shapes)
    return True


# Each piece of a function is taken to depend on all its arguments, which is not so only of meshgrid.
@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "meshgrid"])
def test_every_function_declares_its_derivative(name):
    dice = random.Random(name)
    for template in TEMPLATES[name]:
        accepted = check(fill(template, lambda pool: pool[0]), [[3, 6, 4]] * 5)
        assert accepted or template != TEMPLATES[name][0]
        check(fill(template, dice.choice), [[3, 6, 4]] * 4 + [[3, 2, 4]])


@pytest.mark.parametrize(
    "text",
    [
        *(f"scatter_reduce(x, 0, i[:, :2], y, '{how}')" for how in ("sum", "mean", "prod", "amax", "amin")),
        *("scatter_add(x, 0, i[:1], y)", "std(x[:1], 0)", "var(x[:1], 0, correction=0)", "2.0 // x"),
        *("x + detach(x // y)", "x * (y // 2 > 0)", "type_as(x, y // 2)", "floor(x // 2) + y", "long(x) // 2 * y"),
        *("sum([x // 2] + [y] * 9)", "x // 2 if not training else x", "[x, y // 2]", "float(sort(x // 2)[1]) + y"),
        *("sum(x, 0, dtype=int64)", "prod(x, dtype=int32)"),
    ],
)
def test_gaps_count_only_where_the_gradient_goes(text):
    assert check(text, [[3, 6, 4]] * 5)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in TEMPLATES if not re.search("rand|bernoulli|gumbel|drop", name)])
def test_torchscripts_optimiser_gives_the_gradients_of_eager(name):
    """It derives its own backward for a run of operations, so each function is tried after a product, in bfloat16."""
    product = "linear(x, stack([z[0, 0], z[0, 1], y[0, 0], y[0, 1]]))"
    compared = 0
    for template in TEMPLATES[name]:
        # At a round bound, values tie with it, and there the gradient is a matter of convention.
        text = fill(template.replace("{typed}", ", dtype=float32").replace("{number}", "0.3"), lambda pool: pool[0])
        tensors = tensors_like([[3, 6, 4]] * 5, [torch.bfloat16] * 3)
        block = block_of(tensors, symbolic=False)
        try:
            formula = block.bind("({}) * 3 + 1".format(re.sub(r"\bx\b", product, text)))
        except Problem:
            continue
        if not formula.flows[0] or any(gap for _, gap in formula.flows[0]):
            continue
        module = block.module(formula)
        operands = [tensors[key].requires_grad_(tensors[key].is_floating_point()) for key in formula.operands]
        floats = [each for each in operands if each.requires_grad]
        expected, *_, actual = (
            torch.autograd.grad(run(*operands).float().sum(), floats, materialize_grads=True)
            for run in [module, *[torch_compat.script(module)] * 4]
        )
        torch.testing.assert_close(actual, expected, rtol=0.1, atol=1, equal_nan=True, msg=lambda m: f"{text}: {m}")  # noqa: B023
        compared += 1
    assert compared or name not in ("softmax", "clamp", "attention", "grouped_mm")
