"""The formula for a recorded call against that call in torch: type, values and gradients."""

import ast
import random
import re
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

from modelkiln_service.capture.rewrites import REWRITES, SAME_NAMES, assumptions, spellings
from modelkiln_service.capture.rewrites.matching import Rewrite
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import TensorType
from tests.capture.torch_calls import CALLS, DRAWS, WITHOUT_SPELLING
from tests.formulas import oracle
from tests.formulas.cases import TEMPLATES, fill, tensors_like
from tests.formulas.harness import Block
from tests.formulas.test_against_torch import block_of, run

_IN_PLACE = ("zero", "fill", "copy", "normal", "uniform", "exponential", "bernoulli")
_RENAMED = {"log_sigmoid": "logsigmoid", "_threshold": "threshold"}


def function_of(namespace, name):
    if namespace == "Tensor" and name in _IN_PLACE:
        return lambda x, *more, **named: getattr(x.clone(), f"{name}_")(*more, **named)
    if namespace == "Tensor" and not callable(found := getattr(torch.Tensor, name)):
        return found.__get__
    module, _, inner = name.partition("_")
    if module in ("linalg", "special"):
        return getattr(getattr(torch, module), inner)
    return getattr({"torch": torch, "F": F, "Tensor": torch.Tensor}[namespace], _RENAMED.get(name, name))


def parsed(text):
    return ast.parse(text, mode="eval").body


def typing_in(block):
    def type_of(argument):
        with suppress(Problem):
            found = block.bind(ast.unparse(argument)).type
            return found if isinstance(found, TensorType) else None
        return None

    return type_of


def formula_for(text, block):
    for spelling in spellings(parsed(text), typing_in(block)):
        with suppress(Problem):
            return block.bind(ast.unparse(spelling))
    return None


def by_torch(text, tensors):
    namespace, name, arguments = re.fullmatch(r"(\w+)\.(\w+)(\(.*\))", text).groups()
    result = run(oracle.evaluate, f"called{arguments}", {**tensors, "called": function_of(namespace, name)})
    return [result] if isinstance(result, torch.Tensor) else list(result)


def by_formula(formula, block, tensors):
    result = run(block.module(formula), *(tensors[key] for key in formula.operands))
    return [result] if isinstance(result, torch.Tensor) else list(result)


def gradients(results, tensors):
    floats = [each for each in tensors.values() if each.requires_grad]
    total = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in results)
    if not total.requires_grad:
        return [torch.zeros_like(each) for each in floats]
    return list(torch.autograd.grad(total, floats, materialize_grads=True))


def operands():
    tensors = tensors_like([[3, 6, 4]] * 5, [torch.float32] * 3)
    return {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}


def assert_same(expected, formula, block, tensors):
    actual, close = by_formula(formula, block, tensors), {"equal_nan": True, "rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, **close)
    if not any(gap for flow in formula.flows for _, gap in flow):
        slopes = zip(gradients(actual, tensors), gradients(expected, tensors), strict=True)
        for ours, theirs in slopes:
            torch.testing.assert_close(ours[theirs.isfinite()], theirs[theirs.isfinite()], **close)


@pytest.mark.parametrize("text", CALLS)
def test_a_rewrite_means_what_torch_does(text):
    block = block_of(tensors := operands(), symbolic=False)
    assert_same(by_torch(text, tensors), formula_for(text, block), block, tensors)


@pytest.mark.parametrize("text", DRAWS)
def test_a_draw_has_torchs_distribution(text):
    block, levels = block_of(tensors := {"x": torch.zeros(20000)}, symbolic=False), torch.linspace(0.05, 0.95, 10)
    (actual,), (expected,) = by_formula(formula_for(text, block), block, tensors), by_torch(text, tensors)
    torch.testing.assert_close(actual.quantile(levels), expected.quantile(levels), rtol=0, atol=expected.std() / 10)


@pytest.mark.parametrize("text", WITHOUT_SPELLING)
def test_a_near_miss_has_no_formula(text):
    assert formula_for(text, block_of(operands(), symbolic=False)) is None


def test_every_template_has_a_call():
    rewrites = {rewrite for each in REWRITES.values() for rewrite in each}
    unused = {(rewrite, template) for rewrite in rewrites for template in rewrite.templates}
    type_of = typing_in(block_of(operands(), symbolic=False))
    for call in map(parsed, CALLS + DRAWS):
        name = call.func.attr
        for rewrite in REWRITES.get(f"{call.func.value.id}.{name}") or REWRITES.get(name, ()):
            alone = {t: Rewrite(rewrite.names, rewrite.signature, t, when=rewrite.when) for t in rewrite.templates}
            keywords = [each for each in call.keywords if each.arg not in ("out", "inplace", "_stacklevel")]
            fitting = (template for template, one in alone.items() if one.apply(name, call.args, keywords, type_of))
            unused.discard((rewrite, next(fitting, None)))
    assert not [(rewrite.names, template) for rewrite, template in unused]


@pytest.mark.integration
@pytest.mark.parametrize("name", sorted(SAME_NAMES))
def test_a_name_means_the_same_in_every_namespace_that_has_it(name):
    """Each of a function's own cases is tried as a call of torch's, with its arguments in our order."""
    dice, tensors, compared = random.Random(name), operands(), 0
    block = block_of(tensors, symbolic=False)
    texts = [fill(each, choose) for each in TEMPLATES[name] for choose in (lambda pool: pool[0], *[dice.choice] * 3)]
    calls = [node for text in texts for node in ast.walk(parsed(text)) if isinstance(node, ast.Call)]
    for text in dict.fromkeys(ast.unparse(call) for call in calls if call.func.id == name):
        for recorded in (f"{namespace}.{text}" for namespace in ("torch", "F", "Tensor")):
            try:
                expected = by_torch(recorded, tensors)
            except Exception:
                continue
            if name == "group_norm" and "bias=" in text:  # torch's backward fails for a bias without a weight.
                continue
            if (formula := formula_for(recorded, block)) and not recorded.startswith("Tensor.bernoulli"):
                assert_same(expected, formula, block, tensors)
                compared += 1
    assert compared or name in ("size", "len", "numel", "dim", "solve_triangular", "matmul") or "bitwise" in name


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("F.dropout(x, p=0.1, training=training, inplace=False)", "dropout(x, 0.1)"),
        ("F.dropout(x, p=0.1, training=True)", "dropout(x, 0.1, training=True)"),
        ("F.softmax(x, dim=-1, _stacklevel=3, dtype=None)", "softmax(x, dim=-1)"),
        ("torch.conv2d(x, y, None, [1, 1], [2, 2], [1, 1], 8)", "conv2d(x, y, padding=2, groups=8)"),
        ("torch.zeros([2], dtype=model_dtype)", "zeros([2])"),
        ("torch.arange(0, 4, 1.0, dtype=model_dtype)", "arange(0, 4, 1.0, dtype=model_dtype)"),
        ("torch.empty_like(x)", "zeros_like(x)"),
        ("torch.addmm(z, x, y)", "x @ y + z"),
    ],
)
def test_the_best_spelling_is_short(text, short):
    assert ast.unparse(next(spellings(parsed(text), typing_in(block_of(operands(), symbolic=False))))) == short


@pytest.mark.parametrize(
    ("text", "axes"),
    [("Tensor.squeeze(x)", [0, 2]), ("torch.squeeze(x, dim=-1)", [2]), ("Tensor.squeeze(x, 1)", []), ("F.relu(x)", [])],
)
def test_squeeze_assumes_that_a_size_which_varies_is_not_1(text, axes):
    found = assumptions(parsed(text), typing_in(Block().tensor("x", "B", 1, "T")))
    assert [ast.unparse(each) for each in found] == [f"size(x, {axis}) != 1" for axis in axes]


def test_no_call_raises_or_is_changed():
    dice, block = random.Random(0), Block().tensor("x", "B", 1, 4).tensor("s")
    odd = "x s n -1 0 7 1e400 9999999999999 None True 'a' [] [x] [x,s] [[0],[1]] [0,-9] [[]] int64 x[0] {} ... b''"
    values = odd.split()
    names = [(name if "." in name else f"torch.{name}", rewrite) for name in REWRITES for rewrite in REWRITES[name]]
    for name, rewrite in names * 8:
        arguments = ["x", *dice.choices(values, k=3)] if dice.random() < 0.6 else dice.choices(values, k=3)
        keywords = dice.sample([*re.findall(r"(?:^|, )(\w+)", rewrite.signature), "*x", "z"], dice.choice([0, 0, 1, 2]))
        named = [f"*{each}" if "*" in each else f"{each}={dice.choice(values)}" for each in keywords]
        call = parsed(f"{name}({', '.join(arguments[: dice.randrange(5)] + named)})")
        before = ast.dump(call)
        for found in (spellings, assumptions):
            for each in found(call, lambda node: block.values.get(getattr(node, "id", ""))):
                parsed(ast.unparse(each))
        assert ast.dump(call) == before
