"""A model gives the same values whether or not gradients are on, though torch's fused attention would not."""

import copy
import io
import pickle
import sys
from itertools import product

import pytest
import torch
from torch import nn

from modelkiln import Client, torch_compat
from modelkiln_service.backends.source import lower
from modelkiln_service.catalog import LAYERS
from tests.catalog.case import Case
from tests.catalog.examples import example
from tests.catalog.judge import Judge
from tests.client.helpers import chain, succeed
from tests.support import built, module_of, planned

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:Using a target size")

LAYER = {"d_model": 4, "nhead": 2, "dim_feedforward": 6, "batch_first": True}
SOURCE, TARGET = ("src_mask", "src_key_padding_mask"), ("tgt_mask", "tgt_key_padding_mask")
ATTENDERS = {
    "MultiheadAttention": (
        {"embed_dim": 4, "num_heads": 2, "batch_first": True},
        ["query"],
        ("attn_mask", "key_padding_mask"),
    ),
    "TransformerEncoderLayer": (LAYER, ["src"], SOURCE),
    "TransformerEncoder": (LAYER | {"num_layers": 2}, ["src"], ("mask", "src_key_padding_mask")),
    "TransformerDecoderLayer": (LAYER, ["tgt", "memory"], TARGET),
    "TransformerDecoder": (LAYER | {"num_layers": 2}, ["tgt", "memory"], TARGET),
    "Transformer": (LAYER | {"num_encoder_layers": 1, "num_decoder_layers": 1}, ["src", "tgt"], SOURCE + TARGET),
}


def mask(port, dtype):
    """Causal, or padding on the left and throughout, so that some queries see no key. A float mask also has biases."""
    hidden = torch.tensor([[1, 0, 0], [1, 1, 1]] if "padding" in port else [[0, 1, 1], [0, 0, 1], [0, 0, 0]]).bool()
    biases = torch.linspace(-2, 2, hidden.numel()).view_as(hidden)
    return hidden if dtype == "bool" else biases.masked_fill(hidden, -torch.inf)


def masked_use(name, mask_dtype, padding_dtype, **changes):
    params, ports, masks = ATTENDERS[name]
    dtypes = {port: dtype for port in masks if (dtype := padding_dtype if "padding" in port else mask_dtype)}
    tensors = {port: torch.arange(24.0).add(index).sin().view(2, 3, 4) for index, port in enumerate(ports)}
    tensors |= {port: mask(port, dtype) for port, dtype in dtypes.items()}
    return Case(name, params, {port: list(t.shape) for port, t in tensors.items()}, dtypes, **changes), tensors


def assert_gives(expected, model, *arguments):
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model(*arguments), expected, equal_nan=True)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("name", ATTENDERS)
def test_every_kind_of_mask_gives_what_torch_gives_with_gradients(name):
    for dtypes in product(["bool", "float32", None], repeat=2):
        case, tensors = masked_use(name, *dtypes)
        judge, model = Judge(case), built(case.spec()).eval()
        model.load_state_dict(judge.eval().state_dict())
        (expected,) = judge(tensors)
        assert expected.isfinite().all()
        assert_gives(expected, model, *tensors.values())
        assert_gives(expected, model.requires_grad_(False), *tensors.values())


@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_the_attention_weights_are_the_same_too(dtype):
    case, tensors = masked_use("MultiheadAttention", dtype, dtype, reads=("attn_output", "attn_output_weights"))
    model = built(case.spec()).eval()
    assert_gives(model(*tensors.values()), model, *tensors.values())


@pytest.mark.parametrize("name", LAYERS)
def test_no_layer_of_the_catalog_depends_on_gradients_being_on(name):
    case = example(name)
    model = built(case.spec()).eval()

    def seeded():
        torch.manual_seed(0)
        return model(*case.arguments())

    assert_gives(seeded(), seeded)


def test_no_grad_changes_no_value(kiln):
    params = {"nhead": 2, "num_layers": 2, "dim_feedforward": 4, "batch_first": True, "is_causal": True}
    shapes = {"src": ["B", "T", 4], "src_key_padding_mask": ["B", "T"]}
    model = kiln.load(Case("TransformerEncoder", params, shapes, {"src_key_padding_mask": "bool"}).spec(), mode="eval")
    inputs = torch.arange(12.0).view(1, 3, 4).sin(), torch.tensor([[True, False, False]])
    expected = model(*inputs)
    assert expected.isfinite().all()
    scripted = torch_compat.load(io.BytesIO(torch_compat.script(model).save_to_buffer()))
    for form in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), scripted):
        assert_gives(expected, form, *inputs)


@pytest.mark.integration
@pytest.mark.parametrize("name", ATTENDERS)
def test_nor_do_the_torchscript_file_and_a_compiled_model(kiln, name, tmp_path):
    case, tensors = masked_use(name, "bool", "bool")
    model = kiln.load(case.spec(), mode="eval")
    (path,) = kiln.compile(case.spec(), ["torchscript"], mode="eval", output=tmp_path).paths[:1]
    torch.compiler.reset()
    for form in (torch_compat.load(path), torch.compile(model, backend="eager", fullgraph=True)):
        assert_gives(model(*tensors.values()), form, *tensors.values())


def test_blocks_that_differ_in_their_attentions_constants_share_a_class():
    attend = {"id": "attend", "type": "MultiheadAttention", "params": {"num_heads": "$heads", "batch_first": True}}
    plan = planned(
        {
            "modelkiln": 1,
            "inputs": {"x": {"shape": ["B", "T", 4]}},
            "blocks": {"mix": {"params": {"heads": 1}, "nodes": [attend]}},
            "nodes": [{"id": f"by_{heads}", "type": "mix", "params": {"heads": heads}} for heads in (2, 4)],
        }
    )
    assert lower(plan).count("class Mix") == 1
    assert [each.num_heads for each in module_of(plan).modules() if isinstance(each, nn.MultiheadAttention)] == [2, 4]


PLUGIN = """
from torch import nn

class Attend(nn.MultiheadAttention):
    def forward(self, x, padding):
        return super().forward(x, x, x, padding, need_weights=False)[0]

class Layer(nn.TransformerEncoderLayer):
    pass

class Encode(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(Layer(4, 2, 6, batch_first=True), 1)
        self.attend = Attend(4, 2, batch_first=True)

    def forward(self, x):
        padding = x[..., 0] > 0
        return self.attend(self.encoder(x, src_key_padding_mask=padding), padding) + self.encoder(x, None, padding)
"""


@pytest.mark.integration
def test_nor_does_a_plugin_that_holds_or_extends_torchs_attention(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_encoder.py").write_text(PLUGIN)
    spec = chain({"id": "m", "type": "NnModule", "params": {"factory": "my_encoder:Encode"}}, shape=("B", "T", 4))
    with Client("", allow_factories=["my_encoder:Encode"]) as kiln:
        model = kiln.load(spec, mode="eval")
    x, plain = torch.randn(2, 3, 4), sys.modules["my_encoder"].Encode().eval()
    x[..., 0] = torch.tensor([[-1, -1, 1], [1, 1, 1]])
    plain.load_state_dict(model.m.state_dict())
    for form in (model, copy.deepcopy(model)):
        assert_gives(plain(x), form, x)
    torch.save((model, x, plain(x)), "whole.pt")
    script = "import torch; m, x, y = torch.load('whole.pt', weights_only=False); torch.set_grad_enabled(False); "
    script += "print(m(x).allclose(y, atol=1e-5))"
    assert succeed(sys.executable, "-c", script) == "True\n"
