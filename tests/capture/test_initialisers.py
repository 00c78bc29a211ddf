"""Captured initialisers, against the first weights that modules give themselves."""

import copy
import importlib
import inspect
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import init

import modelkiln
from modelkiln import CaptureError
from tests.backends.support import weights
from tests.capture.first_weights import assert_same_start, captured, computed_on_the_server
from tests.support import analysed, module_of

pytestmark = pytest.mark.integration

INPUT = {"x": {"shape": ["B", 4]}}


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        setattr(module, name, tensor if isinstance(tensor, nn.Module | nn.Buffer) else nn.Parameter(tensor))
    return module


def edited(edit):
    """A builder of one parameter, which `edit` initialises."""

    def build():
        module = holder(weight=torch.empty(120, 100))
        with torch.no_grad():
            edit(module.weight)
        return module

    return build


def by_inverse_cdf(weight, std, low, high):
    """A truncated normal, drawn as timm and older releases of torch draw it."""
    start, stop = (math.erf(end / std / math.sqrt(2)) for end in (low, high))
    weight.uniform_(start, stop).erfinv_().mul_(std * math.sqrt(2)).add_(0.0).clamp_(min=low, max=high)


def set_data(weight):
    weight.data = torch.randn(100, 120).t() / 8 + 1


def forget_gate(weight):
    weight.zero_()[30:60] = 1


def symmetric(weight):
    weight.copy_((draw := torch.randn(120, 100)) + draw.flip(0))


SEEDED = {
    "normal": lambda w: init.normal_(w, 1, 0.5),
    "uniform": lambda w: w.uniform_(-3, 1),
    "truncated": lambda w: init.trunc_normal_(w, 1, 2, 0, 4),
    "far truncated": lambda w: init.trunc_normal_(w, a=2, b=3),
    "timm, cut": lambda w: by_inverse_cdf(w, 1, -1, 2),
    "timm, uncut": lambda w: by_inverse_cdf(w, 0.02, -2, 2),
    "kaiming uniform": lambda w: init.kaiming_uniform_(w, 0.5, "fan_out"),
    "kaiming normal": lambda w: init.kaiming_normal_(w, nonlinearity="tanh"),
    "xavier": lambda w: init.xavier_uniform_(w, 3),
    "scaled": lambda w: w.normal_().mul_(-0.1).div_(3).sub_(2),
    "data": lambda w: w.data.uniform_().data.mul_(5),
    "data set": set_data,
    "copied": lambda w: w.copy_(3 - 2 * torch.rand(12000).view(120, 100)),
    "padding": lambda w: w.normal_()[-1].zero_(),
    "padding, then scaled": lambda w: (w.normal_()[7].fill_(0), w.mul_(4)),
    "each row": lambda w: [row.normal_(0, 3) for row in w],
    "each chunk": lambda w: [init.xavier_normal_(part) for part in w.chunk(4, dim=1)],
    "joined": lambda w: w.copy_(torch.cat([torch.randn(20, 100), torch.randn(100, 100)]) * 2),
    "constant": lambda w: init.constant_(w, 0.1).mul_(3),
    "no spread": lambda w: w.normal_(2, 0),
    "eye": init.eye_,
}
COMPUTED = {
    "orthogonal": lambda w: init.orthogonal_(w, 2).mul_(3),
    "bands": lambda w: (w.normal_(), w[:40].mul_(10)),
    "column of zeros": lambda w: w.normal_()[:, 3].zero_(),
    "forget gate": forget_gate,
    "clamped": lambda w: w.normal_().clamp_(-3, 3),
    "log": lambda w: w.uniform_(1, 16).log_(),
    "squared truncated": lambda w: init.trunc_normal_(w, a=0.5, b=2).square_(),
    "exponential": lambda w: w.exponential_(2),
    "symmetric": symmetric,
    "lowest": lambda w: w.fill_(torch.finfo().min),
    "infinite mask": lambda w: w.copy_(torch.full((120, 100), -torch.inf).triu(3)),
    "table": lambda w: w.copy_(torch.linspace(0, 1, 120)[:, None] ** torch.arange(100)),
}


@pytest.mark.parametrize("name", [*SEEDED, *COMPUTED])
def test_an_initialiser_keeps_its_distribution_and_is_seeded_if_it_has_a_name(name, tmp_path):
    build = edited((SEEDED | COMPUTED)[name])
    analysis = captured(build)

    assert not analysis.diagnostics
    assert_same_start(analysis.plan, build, tmp_path)
    assert computed_on_the_server(analysis.plan) == ({"weight"} if name in COMPUTED else set())


def test_a_draw_that_is_read_twice_stays_one_draw(tmp_path):
    mirrored = weights(captured(edited(symmetric)).plan, tmp_path)["weight"]
    repeated = weights(captured(edited(lambda w: w.copy_(torch.randn(100)))).plan, tmp_path)["weight"]

    assert torch.equal(mirrored, mirrored.flip(0))
    assert torch.equal(repeated, repeated[0].expand(120, 100))


def redrawn_padding():
    table = nn.Embedding(50, 40, padding_idx=2)
    init.normal_(table.weight)
    return nn.Sequential(table, nn.Embedding(50, 40, padding_idx=0))


def from_outside_torch():
    drawn, scaled = torch.Tensor(40, 50), torch.from_numpy(np.arange(1, 7, dtype=np.float32) ** 0.5)
    init.xavier_uniform_(drawn)
    return holder(
        drawn=drawn,
        scaled=scaled.mul_(2),
        listed=torch.FloatTensor([1, 5, 2]),
        lowest=nn.Buffer(torch.tensor([0, -math.inf, 3, 2])),
        phases=nn.Buffer(torch.view_as_real(torch.polar(torch.ones(5), torch.arange(5.0))), persistent=False),
    )


MODULES = {
    "recurrent": lambda: holder(a=nn.LSTM(20, 30, 2, proj_size=10, bidirectional=True), b=nn.GRUCell(20, 30)),
    "attention": lambda: holder(a=nn.MultiheadAttention(32, 4), b=nn.MultiheadAttention(32, 4, 0, True, True, kdim=8)),
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.PReLU(), nn.ConvTranspose1d(16, 8, 5)
    ),
    "cast": lambda: nn.Sequential(nn.Linear(30, 40), nn.GRU(40, 9), nn.BatchNorm1d(9)).to(torch.bfloat16),
    "emptied": lambda: nn.Linear(30, 40, device="meta").to_empty(device="cpu").apply(nn.Linear.reset_parameters),
    "padding": redrawn_padding,
    "picked": lambda: holder(
        weight=torch.randn(40, len(kept := torch.arange(90).remainder(3).nonzero())), kept=nn.Buffer(kept)
    ),
    "outside": from_outside_torch,
}


@pytest.mark.parametrize("name", MODULES)
def test_torchs_layers_start_as_they_do(name, tmp_path):
    analysis = captured(MODULES[name])

    assert not analysis.diagnostics
    assert_same_start(analysis.plan, MODULES[name], tmp_path)


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 99}
ARCHITECTURES = {
    "LlamaForCausalLM": {**SIZES, "pad_token_id": 5, "initializer_range": 0.05},
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 3, "n_head": 4, "vocab_size": 99, "n_positions": 32},
    "BertForMaskedLM": SIZES,
    "T5ForConditionalGeneration": {"d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "vocab_size": 99},
    "MambaForCausalLM": {
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "vocab_size": 99,
        "rescale_prenorm_residual": True,
    },
    "ViTModel": {**SIZES, "image_size": 32, "patch_size": 4},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_models_start_as_they_do(name, tmp_path):
    kind = getattr(pytest.importorskip("transformers"), name)

    def build():
        return kind(kind.config_class(**ARCHITECTURES[name]))

    analysis = captured(build)

    assert not analysis.diagnostics
    assert_same_start(analysis.plan, build, tmp_path)
    assert {key.rpartition("mixer.")[2] for key in computed_on_the_server(analysis.plan)} <= {"A_log", "dt_proj.bias"}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4 if n == 0 else 80, 80) for n in range(3)))
        self.gain = nn.Parameter(torch.full((80,), 1e-5))
        self.register_buffer("ramp", (1 + torch.arange(80) / 79) ** 2, persistent=False)
        self.mask = torch.ones(80, 80).tril(-1)

    def forward(self, x):
        return (self.layers(x) * self.gain + self.ramp) @ self.mask

    def initialise(self):
        for depth, layer in enumerate(self.layers):
            init.trunc_normal_(layer.weight, std=0.02 * 3**depth)
            layer.bias.data.zero_()
        return self


@pytest.mark.parametrize("inputs", [None, INPUT])
def test_init_is_captured_and_changes_no_real_weight(inputs, tmp_path):
    module = Scaled()
    before = copy.deepcopy(module.state_dict())
    analysis = captured(module, inputs, init=Scaled.initialise)

    assert not analysis.diagnostics
    assert_same_start(analysis.plan, lambda: Scaled().initialise(), tmp_path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("source", [Scaled, Scaled()], ids=["builder", "built"])
def test_the_tensors_that_no_checkpoint_has_are_exact(source):
    module, x = Scaled(), torch.linspace(-1, 1, 12).reshape(3, 4)
    generated = module_of(captured(source, INPUT).plan)
    generated.load_state_dict(module.state_dict())

    assert torch.equal(generated(x), module(x))


def test_a_builder_leaves_the_real_module_that_it_wraps_as_it_was():
    backbone = Scaled()
    before = copy.deepcopy(backbone.state_dict())
    analysis = captured(lambda: nn.Sequential(backbone, nn.Linear(80, 2)), INPUT)

    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert [each.message.partition(":")[0] for each in analysis.diagnostics] == [
        "the first values of 0.layers.0.weight and 5 more are not known"
    ]


def test_what_a_builder_imports_or_caches_holds_real_tensors_afterwards(tmp_path, monkeypatch):
    (tmp_path / "lazily_imported.py").write_text(
        "import functools, torch\n"
        "MEAN = torch.tensor([1.0, 5.0])\n"
        "ramp = functools.cache(lambda: torch.arange(2.0))\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.shift = torch.nn.Parameter(MEAN + ramp())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def build():
        return importlib.import_module("lazily_imported").Model()

    assert module_of(captured(build).plan).shift.tolist() == build().shift.tolist() == [1, 6]


def test_unknown_first_values_get_one_warning_and_for_weights_only_an_error():
    (warning,) = captured(Scaled(), INPUT).diagnostics
    with pytest.raises(CaptureError) as raised:
        modelkiln.capture(Scaled())

    assert warning.message == (
        "the first values of layers.0.weight and 5 more are not known: torch's layers start as torch's do, and other "
        "tensors as zeros; pass a function that builds the module, or init=, or compile with a checkpoint"
    )
    assert [each.message for each in raised.value.diagnostics] == [
        "the first values of layers.0.weight and 5 more are not known"
    ]


def test_a_buffer_that_forward_needs_cannot_be_on_meta():
    with torch.device("meta"):
        module = Scaled()
    with pytest.raises(CaptureError, match="the first values of ramp and 1 more are not known"):
        modelkiln.capture(module, INPUT)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda w: None, "are never set"),
        (lambda w: w[:60].normal_(), "are never set"),
        (lambda w: w.mul_(2), "are never set"),
        (lambda w: w.copy_(torch.from_numpy(np.random.default_rng(0).random((120, 100)))).add_(torch.rand(1)), "many"),
        (lambda w: w.normal_() if torch.rand(1).sum() > 0.5 else w.zero_(), "decides by a tensor's values"),
        (lambda w: w.normal_().div_(w.std().item()), "takes a Python number from a tensor's values"),
        (lambda w: w.missing(), "raises AttributeError"),
    ],
)
def test_what_the_client_cannot_record_is_refused_at_the_users_line(edit, reason):
    with pytest.raises(CaptureError, match=reason) as raised:
        modelkiln.capture(edited(edit))

    assert {each.file for each in raised.value.diagnostics} == {__file__}


def test_what_no_formula_can_say_is_refused_at_the_users_line():
    line = inspect.currentframe().f_lineno + 1
    capture = modelkiln.capture(edited(lambda w: w.copy_(torch.linalg.pinv(torch.randn(100, 120)))))

    with pytest.raises(Exception, match="which no formula can say") as raised:
        analysed(capture.content)
    assert [(each.file, each.line) for each in raised.value.diagnostics] == [(__file__, line)]


def test_a_copy_of_a_drawn_tensor_gets_a_warning():
    (warning,) = captured(lambda: holder(student=(layer := nn.Linear(3, 3)), teacher=copy.deepcopy(layer))).diagnostics

    assert warning.message == (
        "teacher.weight comes from the same random draw as student.weight (and so for 1 more); "
        "the spec draws each apart"
    )


def test_a_class_that_needs_arguments_is_told_to_get_a_builder():
    with pytest.raises(CaptureError, match="hint: it is called with no arguments: give a function that builds it"):
        modelkiln.capture(nn.Linear, INPUT)
    with pytest.raises(CaptureError, match="hint: if it runs on real ones"):
        modelkiln.capture(lambda: nn.Linear(4, "two"), INPUT)
