"""A hint's fix works, and never leads to another computation."""

import inspect
import re

import pytest
import torch
from torch import nn

from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.schemes import KINDS
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.formulas.functions import ALIASES, FUNCTIONS
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.spelling import fold, likely_names
from tests.spec.helpers import mlnode_file, refused
from tests.support import REGISTRY, analysed, planned

HEAD = (
    "modelkiln: 1\nparams: {w: 4, act: {role: activation, default: relu, optional: true}}\ninputs: {x: [B, 4, 9, 9]}\n"
)
OWNERS = (torch, torch.Tensor, torch.linalg, torch.special, nn, nn.functional, nn.init)
TORCH_NAMES = sorted({name for owner in OWNERS for name in dir(owner) if not name.startswith("_")})
SAME_FUNCTIONS = {"expit": "sigmoid", "fix": "trunc", "gammaln": "lgamma", "ger": "outer", "psi": "digamma"}
SAME_LAYERS = {
    **dict.fromkeys(("cat", "concatenate"), "Concat"),
    "mul": "Multiply",
    "sub": "Subtract",
    "div": "Divide",
    "expit": "Sigmoid",
    "kl_div": "KLDivLoss",
    "cross_entropy": "CrossEntropyLoss",
    "multi_head_attention_forward": "MultiheadAttention",
    "binary_cross_entropy": "BCELoss",
    "binary_cross_entropy_with_logits": "BCEWithLogitsLoss",
}


def error_of(text):
    try:
        found = analysed(text).diagnostics
    except DiagnosticError as error:
        found = error.diagnostics
    return next(each for each in found if each.is_error)


def hint_of(node):
    return error_of(f"{HEAD}nodes:\n- {node}").hint


def others_suggested(names, known):
    """The suggestions that are more than another spelling, or the same layer with a rank."""
    pairs = ((name, each) for name in names if name not in known for each in likely_names(name, known))
    return {name: each for name, each in pairs if fold(name) not in (fold(each), re.sub(r"\dd$", "", fold(each)))}


def test_no_name_of_torchs_is_taken_for_another_function():
    names = [name for name in TORCH_NAMES if name not in ALIASES]
    assert others_suggested(names, FUNCTIONS) == SAME_FUNCTIONS | {"CrossEntropyLoss": "cross_entropy"}
    x = torch.linspace(0.5, 4, 8)
    for name, ours in SAME_FUNCTIONS.items():
        arguments = (x, x) if name == "ger" else (x,)
        theirs = getattr(torch, name, None) or getattr(torch.special, name)
        assert torch.equal(theirs(*arguments), getattr(torch, ours)(*arguments))


def test_no_name_of_torchs_is_taken_for_another_layer_or_initialiser():
    assert others_suggested(TORCH_NAMES, REGISTRY.names(None)) == SAME_LAYERS
    assert others_suggested(TORCH_NAMES, KINDS) == {}


def test_no_param_of_torchs_is_taken_for_one_that_does_another_job():
    layers = [getattr(nn, name) for name in LAYERS if hasattr(nn, name)]
    names = {name for layer in layers for name in inspect.signature(layer).parameters}
    pairs = {
        frozenset(pair) for kind in LAYERS.values() for pair in others_suggested(names, kind.param_names()).items()
    }
    same = ["in_features in_channels", "out_features out_channels", "nhead num_heads", "embed_dim embedding_dim"]
    assert pairs == {frozenset(pair.split()) for pair in (*same, "dim dims")}


@pytest.mark.parametrize(
    "node",
    [
        *(f"expr: {name}(x)" for name in ("nonzero", "drop_block", "geglu", "swiglu", "cosine", "relu2", "cummax")),
        *(f"type: {name}" for name in ("DropBlock", "GEGLU", "RMSELoss", "xLSTM", "Conv4d", "AdaptiveMinPool2d")),
        "{type: Linear, params: {out_features: 2}, init: {weight: lecun_normal}}",
        "{type: Linear, params: {out_features: 2}, init: {weight: {name: kaiming_normal, mode: fan_avg}}}",
        "{type: Conv2d, params: {out_channels: 2, kernel_size: 1, output_padding: 1}}",
        "expr: pad(x, [1, 1, 1, 1], 'symmetric')",
        "{id: fc1, type: ReLU}\n- {type: ReLU, inputs: fc2}",
    ],
)
def test_nothing_else_is_suggested(node):
    assert not re.search("did you mean|is a layer|is a function", hint_of(node))


@pytest.mark.parametrize(
    ("node", "hint"),
    [
        ("expr: sigmod(x)", "did you mean sigmoid?"),
        ("expr: logsoftmax(x, 1)", "did you mean log_softmax?"),
        ("expr: swish(x)", "did you mean silu?"),
        ("expr: relu_(x)", "a formula changes no tensor in place: use relu, which gives a new one"),
        ("expr: bilinear(x, x)", "Bilinear is a layer: give it a node of its own, with `type: Bilinear`"),
        (
            "expr: max_unpool(x)",
            "a layer does this: give it a node of its own, of the type MaxUnpool1d, MaxUnpool2d or MaxUnpool3d",
        ),
        ("expr: x if w == no else -x", "write false, or put it in quotes if it is text"),
        ("expr: lambda_init * (x", "write one expression, as in Python"),
        ("expr: F.bilinear(x, x)", "Bilinear is a layer: give it a node of its own, with `type: Bilinear`"),
        ("expr: x.nonzero()", "formulas have no function nonzero"),
        ("expr: x ^ 2", "^ is exclusive or: write ** for a power"),
        ("expr: pad(x, [1, 1], \u201creflect\u201d)", 'write "reflect"'),
        (
            "{expr: x * ${w}}",
            "in an expr, write the name alone; elsewhere put the whole value in '$(...)', with bare names",
        ),
        ("{type: ReLU, when: None}", "write false to skip the node, or leave `when` out"),
        ("type: Dense", "did you mean Linear?"),
        ("type: Conv", "did you mean Conv1d, Conv2d or Conv3d?"),
        ("type: BachNorm2D", "did you mean BatchNorm2d?"),
        ("type: Mean", "mean is a function: call it in a formula, with `expr` in place of `type`"),
        ("{type: Linear, params: {units: 2}}", "did you mean out_features?"),
        ("{type: Linear, params: {out_features: 2^10}}", "make out_features a valid integer"),
        ("{type: ReLU, share: false}", "write null to share nothing, or leave it out"),
        ("{type: $act}\noverrides: {act: None}", "write null for no layer, in a slot that is optional"),
    ],
)
def test_a_slip_or_a_synonym_gets_its_hint(node, hint):
    assert hint_of(node) == hint


CONV = "nodes:\n- id: c\n  type: Conv2d\n  params:\n    out_channels: {}\n    kernel_size: {}\n"
WIDTH, KERNEL = HEAD + CONV.format("HERE", 3), HEAD + CONV.format(2, "HERE")


@pytest.mark.parametrize(
    ("spec", "written", "meant"),
    [
        *((KERNEL, written, "[3, 5]") for written in ("(3, 5)", "(3,5,)", "3, 5")),
        (KERNEL, "($w, 5)", "[4, 5]"),
        (KERNEL.replace("HERE", "[HERE, 5]"), "w", "4"),
        *((WIDTH, written, "1000") for written in ("1_000", "1,000", "10 ** 3", "250 * w")),
        *((WIDTH, written, "4") for written in ("${w}", "${ w }", "w")),
        *((WIDTH, written, "8") for written in ("${w * 2}", "$w * 2", "2 * $w", "2*${w}", "${w - 2} * 4")),
        (HEAD + "nodes: [{id: c, type: Linear, params: {out_features: HERE}}]", "${w}", "4"),
        (HEAD + "nodes: [{id: c, type: Linear, params: {out_features: HERE}}]", "${max(w, 6)}", "6"),
        (WIDTH.replace("HERE", "$w") + "overrides: {w: HERE}", "1_000", "1000"),
        (WIDTH.replace("HERE", "$w").replace("w: 4", "w: HERE"), "1_000", "1000"),
        (WIDTH.replace("HERE", "2") + "overrides:\n  c.kernel_size: HERE", "(3, 5)", "[3, 5]"),
        ("modelkiln: 1\nnodes: [{type: ReLU}]\ninputs:\n  x: HERE", "(B, 1_000)", "[B, 1000]"),
        ("modelkiln: 1\nnodes: [{type: ReLU}]\ninputs: {x: [B, HERE]}", "1_000", "1000"),
        (HEAD + "nodes:\n- type: Add\n  inputs: HERE", "(x, x)", "[x, x]"),
        (HEAD + "nodes:\n- type: HERE", "${act}", "$act"),
        (HEAD + "nodes:\n- type: ReLU\n  repeat: HERE", "${w}", "4"),
        (HEAD + "nodes:\n- type: ReLU\n  repeat: HERE", "None", "null"),
        (HEAD + "nodes:\n- type: ReLU\n  when: HERE", "off", "false"),
        (HEAD + "nodes:\n- type: GELU\n  params: {approximate: HERE}", "\u201ctanh\u201d", "tanh"),
    ],
    ids=lambda value: value[-24:],
)
def test_the_spelling_in_a_hint_gives_the_model_that_was_meant(spec, written, meant):
    hint = error_of(spec.replace("HERE", written)).hint
    fix = re.search(r"write (.*?)( in place of .*)?$", hint)[1]
    assert plan_digest(planned(spec.replace("HERE", fix))) == plan_digest(planned(spec.replace("HERE", meant)))


def test_a_tuple_within_braces_is_not_told_to_take_quotes():
    node = "{id: c, type: Conv2d, params: {out_channels: 2, kernel_size: (3, 3)}}"
    assert hint_of(node) == "YAML has no tuples: write a list, with [ and ] in place of ( and )"
    assert planned(f"{HEAD}nodes:\n- {node.replace('(', '[').replace(')', ']')}").parameter_count == 74


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *((name, name) for name in ("stem/fc", "stem-fc", "stem.fc", "stem fc", "1st/fc", "a/b/0")),
        ("stem/fc", "stem_fc"),
    ],
)
def test_an_id_that_a_formula_cannot_spell_gets_a_local_name(name, written):
    spec = f"{HEAD}nodes:\n- {{id: {name}, type: Tanh}}\n- expr: relu(HERE) + x\n"
    wire, local = re.search(r"add `(.*)`, and write (\w+)$", error_of(spec.replace("HERE", written)).hint).groups()
    plain = spec.replace(name, "h").replace("HERE", "h")
    assert plan_digest(planned(f"{spec.replace('HERE', local)}  {wire}")) == plan_digest(planned(plain))


def test_a_misspelt_mlnode_input_is_named():
    (found,) = refused(mlnode_file({"x": "Inptu", "act": "ReLU"}, "x>act"))
    assert found == "1: unknown-type: node x has the unknown type Inptu (did you mean Input?)"
