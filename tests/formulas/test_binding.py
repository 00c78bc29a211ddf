"""What a formula reads, what is folded, the code that is left, and what is said of a mistake."""

import ast
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import parse_formula
from modelkiln_service.formulas.functions import FUNCTIONS
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import DType, evaluate
from tests.formulas.families.decoders import rope
from tests.formulas.harness import Block


@pytest.fixture
def block():
    block = Block({"heads": 4, "gated": False, "absent": None, "dims": [1, 2]})
    block.tensor("tokens", "B", "T", dtype="int64").tensor("x", "B", "T", 8).tensor("table", 128, 8)
    block.tensor("mask", "B", "T", dtype="bool", optional=True).tensor("lstm.h_n", 1, "B", 8).tensor("parts.0", "B", 3)
    block.values["layers[:]"] = (block.values["x"],) * 3
    return block


def test_parsing_finds_values_and_ports_but_not_functions():
    parsed = parse_formula("relu(relu) + cat([µ, lstm.h_n, lstm.c_n, parts.0], dim=class) if entrée else नाम", Limits())
    assert parsed.names == ("relu", "µ", "lstm", "parts", "class", "entrée", "नाम")
    assert parsed.ports == {"lstm": {"h_n", "c_n"}, "parts": {"0"}}


@pytest.mark.parametrize(
    ("text", "result", "operands", "python"),
    [
        ("x * heads ** -0.5", "float32[B, T, 8]", "x", "_0 * 0.5"),
        ("x * missing if gated else x", "float32[B, T, 8]", "x", "_0"),
        ("x if absent is None else x + absent", "float32[B, T, 8]", "x", "_0"),
        ("tokens * size(x, -1)", "int64[B, T]", "tokens", "_0 * 8"),
        ("x / sqrt(T)", "float32[B, T, 8]", "x T", "_0 / _1 ** 0.5"),
        ("view(x, B * T, -1)", "float32[B * T, 8]", "x B T", "_0.reshape([_1 * _2, -1])"),
        ("lstm.h_n[-1] * sum(parts.0)", "float32[B, 8]", "lstm.h_n parts.0", "_0[-1] * _1.sum()"),
        ("x[:, 2:] - x[:, :-2]", "float32[B, max(T - 2, 0), 8]", "x", "_0[:, 2:] - _0[:, :-2]"),
        ("stack(layers[:], -1)", "float32[B, T, 8, 3]", "layers[:]", "torch.stack(_0, dim=-1)"),
        ("x / len(layers[:])", "float32[B, T, 8]", "x", "_0 / 3"),
        ("cat(layers[:] + [x], 2)", "float32[B, T, 32]", "layers[:] x", "torch.cat([_0[0], _0[1], _0[2], _1], dim=2)"),
        ("dropout(x, 0.1)", "float32[B, T, 8]", "x", "F.dropout(_0, p=0.1, training=self.training)"),
        ("mask", "bool[B, T] or None", "mask", "_0"),
        ("ones(T)", "float32[T]", "T tokens", "torch.ones([_0], dtype=_model_dtype, device=_1.device)"),
        ("x + ones(8)", "float32[B, T, 8]", "x", "_0 + torch.ones([8], dtype=_0.dtype, device=_0.device)"),
    ],
)
def test_binding(block, text, result, operands, python):
    formula = block.bind(text)
    assert (str(formula.type), formula.operands, ast.unparse(formula.code)) == (result, (*operands.split(),), python)
    assert block.checker.constraints.describe() == []


def test_a_formula_may_be_plainly_none(block):
    assert block.bind("None if absent is None else absent + 1").type is None


@pytest.mark.parametrize(
    ("text", "constraints"),
    [
        ("x + table[:T]", ["T <= 128"]),
        ("x[:, 3]", ["T >= 4"]),
        ("chunk(x, 2, 1)[0]", ["T % 2 == 0"]),
        ("x @ x", ["T == 8"]),
    ],
)
def test_requirements_become_constraints(block, text, constraints):
    block.bind(text)
    assert block.checker.constraints.describe() == constraints


@pytest.mark.parametrize(
    "text",
    [
        "x if mask is None else x * mask[..., None]",
        "x * mask[..., None] if not mask is None else x",
        "x * mask[..., None] if mask is not None and training and size(mask, 1) > 1 else -x",
        "x if mask is None or T < 2 else where(mask[..., None], x, 0)",
        "x * (0.5 if training else 1) * (T > 2) * min(T, 4) * abs(B - T) / max(T, 2.5) * 2 ** B",
        "x * (1 < B <= T) * (T % 2 or training)",
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_run_time_choices_agree_with_python_when_scripted(block, text, training):
    formula = block.bind(text)
    module = torch_compat.script(block.module(formula).train(training))
    for mask in (None, torch.rand(2, 4) > 0.5):
        values = {"x": torch.randn(2, 4, 8), "mask": mask, "B": 2, "T": 4}
        names = {"training": training, "where": torch.where, "size": torch.Tensor.size}
        torch.testing.assert_close(module(*(values[key] for key in formula.operands)), eval(text, names | values))


def test_new_tensors_follow_the_models_device_and_dtype():
    block = Block(dtype=DType.BFLOAT16).tensor("x", "B", 4, dtype="bfloat16")
    formula = block.bind("rope(x) + tril(ones(B, 4)) * tensor([1.0, 2, 3, 4]) + arange(4) + eye(4)[0] * log(B)")
    assert formula.type.dtype is DType.BFLOAT16
    result = block.module(formula)(torch.zeros(3, 4, dtype=torch.float16, device="meta"), 3)
    assert (result.dtype, result.device.type) == (torch.float16, "meta")


def test_rope_keeps_late_positions_apart_in_bfloat16():
    block = Block().tensor("x", "T", 8, dtype="bfloat16")
    x = torch.ones(4096, 8, dtype=torch.bfloat16)
    torch.testing.assert_close(block.module(block.bind("rope(x)"))(x), rope(x), atol=0.02, rtol=0)


def test_attention_dropout_that_ignores_the_mode_gets_a_warning(block):
    block.bind("scaled_dot_product_attention(x, x, x, dropout_p=0.1 if training else 0)")
    assert block.checker.warnings == []
    block.bind("scaled_dot_product_attention(x, x, x, dropout_p=0.1)")
    assert [warning.hint for warning in block.checker.warnings] == ["write dropout_p=0.1 if training else 0"]


@pytest.mark.parametrize(
    "text",
    [
        "x @ transpose(x, 1, 2)",
        "x[:, None] @ transpose(x, 1, 2)",
        "linear(x, table)",
        "einsum('btd,vd->btv', x, table)",
        "einsum('btd,bsd,bse->bte', x, x, x)",
        "einsum('btd,btd->btd', x, x)",
        "scaled_dot_product_attention(x, x[:, 1:], x[:, 1:, :3], is_causal=True)",
    ],
)
def test_multiply_accumulates_are_half_of_torchs_flops(block, text):
    formula = block.bind(text)
    values = {"x": torch.randn(2, 5, 8), "table": torch.randn(128, 8)}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        block.module(formula)(*(values[key] for key in formula.operands))
    assert 2 * evaluate(block.checker.macs, {"B": 2, "T": 5}) == counter.get_total_flops()


MISTAKES = {
    "x +": "invalid-formula: cannot read `x +`: invalid syntax | write one expression, as in Python",
    "x * $heads": "invalid-formula: cannot read `x * $heads`: invalid syntax | names take no $ inside an expression",
    "x.view(-1)": "invalid-formula: has the method call `x.view(-1)`, which an expression may not have"
    " | methods take the tensor first: write view(x, ...)",
    "torch.relu(x)": "invalid-formula: has the call `torch.relu(x)`, which an expression may not have"
    " | functions have bare names: write relu(...)",
    "topk(x, 2).values": "invalid-formula: has the attribute `topk(x, 2).values`, which an expression may not have"
    " | a dot picks a node's port; index a function's results",
    "__import__('os')": "unknown-name: calls __import__, which is not a known function, in `__import__('os')` | ",
    "sofmax(x, 1)": "unknown-name: calls sofmax, which is not a known function, in `sofmax(x, 1)`"
    " | did you mean softmax?",
    "x * head": "unknown-name: uses head, which is not a node, an input, a param or a size | did you mean heads?",
    "x * 9 ** 9 ** 9": "limit-exceeded: makes a number that does not fit in 64 bits, in `9 ** 9 ** 9` | ",
    "softmax(x)": "invalid-formula: calls softmax wrongly: missing a required argument: 'dim', in `softmax(x)`"
    " | write softmax(input, dim, dtype=None)",
    "sum(x, 1, keep_dim=True)": "invalid-formula: gives sum the unknown argument keep_dim, in"
    " `sum(x, 1, keep_dim=True)` | did you mean keepdim?",
    "unsqueeze(x, T)": "invalid-formula: wants a fixed integer as dim of unsqueeze, and has the size T, in"
    " `unsqueeze(x, T)` | write unsqueeze(input, dim)",
    "relu(x + table[:, :3])": "shape-mismatch: cannot broadcast [B, T, 8] with [128, 3]: on axis -1, 8 and 3 differ,"
    " in `x + table[:, :3]` | make the sizes equal, or one of them 1",
    "unflatten(x, -1, [3, -1])": "shape-mismatch: cannot divide an axis of size 8 into [3, -1], in"
    " `unflatten(x, -1, [3, -1])` | make that size a multiple of 3, or change what it is divided into",
    "x @ table": "shape-mismatch: cannot multiply [B, T, 8] by [128, 8]: 8 and 128 differ, in `x @ table`"
    " | transpose one side",
    "gelu(tokens)": "dtype-mismatch: wants a floating-point tensor, and has int64, in `gelu(tokens)`"
    " | convert it with to(...) or type_as(...)",
    "masked_fill(half(x), x > 0, -1e9)": "dtype-mismatch: has the value -1000000000.0, which float16 cannot hold, in"
    " `masked_fill(half(x), x > 0, -1000000000.0)` | use inf or -inf, or a smaller number",
    "x[x > 0]": "dtype-mismatch: cannot index a tensor with a tensor bool[B, T, 8], in `x[x > 0]`"
    " | a mask would make the shape depend on the data: use where or masked_fill",
    "tokens * mask": "wrong-inputs: computes with a tensor bool[B, T] or None, in `tokens * mask`"
    " | test it first: `... if name is None else ...`",
    "x if training else x[..., 0]": "shape-mismatch: chooses at run time between a tensor float32[B, T, 8] and a tensor"
    " float32[B, T], in `x if training else x[..., 0]` | give both the same shape, with expand(...) if need be",
    "[x, 2]": "invalid-formula: gives a list of 2 with tensors in it, and a formula must give a tensor | ",
    "x[:].port": "invalid-formula: reads `x[:].port`, and x is not a repeated node | ",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_mistakes(block, text):
    with pytest.raises(Problem) as caught:
        block.bind(text)
    assert f"{caught.value.code}: {caught.value.message} | {caught.value.hint}" == MISTAKES[text]


@pytest.mark.parametrize(
    "text",
    [
        "zeros(size(" * 28 + "zeros(B, T, B, T)" + "))" * 28,
        "cat([" * 12 + "x" + "] * 20)" * 12,
        "zeros([2 ** 62] * 64)",
        "unbind(zeros(10 ** 9))[0]",
        "x[" + "None, " * 99 + "]",
    ],
    ids=lambda text: text[:20],
)
def test_short_formulas_that_stand_for_vast_ones_are_refused(block, text):
    with pytest.raises(Problem) as caught:
        block.bind(text)
    assert caught.value.code is Code.LIMIT_EXCEEDED


LEAVES = "x x x tokens mask table T B 0 1 -1 2 0.5 inf None True training 'a' int64 dims [] ... layers[:]"
SIGNS = "+ - * / // % ** @ & < == is in and or"


def nonsense(generator, depth):
    if depth == 0 or generator.random() < 0.3:
        return generator.choice(LEAVES.split())
    a, b, c = (nonsense(generator, depth - 1) for _ in range(3))
    if generator.random() < 0.5:
        arguments = ["x", a, b, c][generator.randrange(2) :][: generator.randint(0, 4)]
        return f"{generator.choice(list(FUNCTIONS))}({', '.join(arguments)})"
    operation = f"({a} {generator.choice(SIGNS.split())} {b})"
    return generator.choice([operation, f"({a} if {b} else {c})", f"({a})[{b}]", f"x[{a}:{b}, {c}]", f"[{a}, {b}]"])


def test_nonsense_gets_a_problem_or_binds_to_text_that_binds_again(block):
    generator, accepted = random.Random(0), 0
    for _ in range(3000):
        text = nonsense(generator, generator.randint(1, 3))
        saved = block.checker.constraints.copy()
        try:
            formula = block.bind(text)
        except Problem:
            pass
        else:
            accepted += 1
            assert block.rebind(formula).text == formula.text, text
        block.checker.constraints = saved
    assert accepted > 300
