"""Every function, against torch: verdict, shape, dtype, values and gradients, and the same when scripted."""

import ast
import random
import warnings

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Problem
from modelkiln_service.formulas.functions import ALIASES, FUNCTIONS
from modelkiln_service.shapes import substitute
from tests.formulas import oracle
from tests.formulas.cases import HOLE, TEMPLATES, draw_case, fill, tensors_like
from tests.formulas.harness import Block

SYMBOLS = {"A": 2, "B": 3, "C": 4, "D": 6}
DRAWS_PER_ACCEPTED = 30


def block_of(tensors, symbolic):
    names = {size: name for name, size in SYMBOLS.items()} if symbolic else {}
    block = Block()
    for name, tensor in tensors.items():
        shape = [size if name == "e" else names.get(size, size) for size in tensor.shape]  # An edge has two ends.
        block.tensor(name, *shape, dtype=str(tensor.dtype).removeprefix("torch."))
    return block


def run(function, *arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


def is_ordinary(text, tensors, result):
    """We may be stricter than torch about scalars, empty tensors, mixed dtypes, negative padding and bools."""
    plain = all(tensor.dim() > 1 and tensor.dtype is torch.float32 for name, tensor in tensors.items() if name in "xyz")
    crops = text.startswith("pad") and "-" in text and "constant" not in text
    return (
        plain and result.numel() > 0 and not crops and not any(word in text for word in ("True", "training", "dtype="))
    )


def judge(text, tensors, *, symbolic, scripted=True):
    """Whether the formula was accepted, after checking all that follows from that."""
    tensors = {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}
    try:
        expected = run(oracle.evaluate, text, tensors)
    except Exception as error:
        expected = error
    block = block_of(tensors, symbolic)
    try:
        formula = block.bind(text)
    except Problem as problem:
        if not symbolic and isinstance(expected, torch.Tensor):
            assert not is_ordinary(text, tensors, expected), f"refused: {problem}"
        return False
    if not all(eval(constraint, dict(SYMBOLS)) for constraint in block.checker.constraints.describe()):
        return False
    module, operands = block.module(formula), [tensors[key] for key in formula.operands]
    if isinstance(expected, Exception):
        raise AssertionError(f"accepted, and torch says {expected!r}")

    assert f"torch.{formula.type.dtype}" == str(expected.dtype), f"dtype {formula.type.dtype} {expected.dtype}"
    shape = [substitute(size, {**SYMBOLS, "E_loops": expected.numel() // 2}) for size in formula.type.shape]
    assert shape == list(expected.shape), f"shape {formula.type} {expected.shape}"
    tolerance = 5e-2 if torch.bfloat16 in (tensors["x"].dtype, expected.dtype) else 1e-4
    close = {"equal_nan": True, "rtol": tolerance, "atol": tolerance}
    actual = run(module, *operands)
    torch.testing.assert_close(actual, expected, **close)
    if tensors["x"].dtype is torch.float32 and actual.isfinite().all() and (slope := gradient(expected, tensors["x"])):
        torch.testing.assert_close(gradient(actual, tensors["x"]) or (torch.zeros_like(slope[0]),), slope, **close)
    if scripted:
        torch.testing.assert_close(run(torch_compat.script(module), *operands), expected, **close)

    again = block.rebind(formula)
    assert (again.type, again.text, ast.dump(again.code)) == (formula.type, formula.text, ast.dump(formula.code))
    return True


def gradient(result, x):
    """None where torch has no derivative."""
    try:
        return torch.autograd.grad(result.square().sum(), x, materialize_grads=True)
    except RuntimeError:
        return None


def test_every_function_has_cases():
    assert TEMPLATES.keys() - {"[]"} == FUNCTIONS.keys()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_plain_use_is_accepted_and_agrees(name):
    text = fill(TEMPLATES[name][0], lambda pool: pool[0])
    assert judge(text, tensors_like([[3, 6, 4]] * 5, [torch.float32] * 3), symbolic=True)


@pytest.mark.parametrize("alias", ALIASES)
def test_another_name_means_what_it_does_in_torch(alias):
    name = ALIASES[alias]
    template = "to(x, {dtype})" if name == "to" else next(each for each in TEMPLATES[name] if each.startswith(name))
    text = fill(template, lambda pool: pool[0]).replace(name, alias, 1)
    assert judge(text, tensors_like([[3, 6, 4]] * 5, [torch.float32] * 3), symbolic=True, scripted=False)


@pytest.mark.parametrize(
    "text", ["mean(x, axis=1, keepdims=True)", "cat([x, y], axis=-1)", "silu(x * 2, inplace=True)"]
)
def test_keywords_that_torch_also_takes(text):
    assert judge(text, tensors_like([[3, 6, 4]] * 5, [torch.float32] * 3), symbolic=True)


def check_drawn_cases(name, examples, scripted):
    """Cases are drawn and judged until half of `examples` are accepted with fixed sizes, and half with symbols."""
    varies = len(TEMPLATES[name]) > 1 or HOLE.search(TEMPLATES[name][0])
    floor, dice = examples // (2 if varies else 4), random.Random(f"{name} {examples}")
    for symbolic in (False, True):
        accepted = 0
        for _ in range(floor * DRAWS_PER_ACCEPTED):
            text, tensors = draw_case(name, dice)
            try:
                accepted += judge(text, tensors, symbolic=symbolic, scripted=scripted)
            except Exception as error:
                error.add_note(f"{text} on { {key: (t.dtype, *t.shape) for key, t in tensors.items()} }, {symbolic=}")
                raise
            if accepted == floor:
                break
        assert accepted == floor, f"too few are accepted, with {symbolic=}"


@pytest.mark.parametrize("name", TEMPLATES)
def test_drawn_cases_agree(name):
    check_drawn_cases(name, 12, scripted=False)


@pytest.mark.integration
@pytest.mark.parametrize("name", TEMPLATES)
def test_many_drawn_cases_agree_when_scripted_too(name):
    check_drawn_cases(name, 18, scripted=True)
