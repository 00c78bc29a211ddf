"""A capture with no inputs, and `fill` on the module that it came from."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import modelkiln
from modelkiln import Client, LoadError
from tests.capture.first_weights import assert_same_start, captured
from tests.client.helpers import serving, succeed

pytestmark = pytest.mark.integration


class Odd(nn.Module):
    """What a spec would not write by itself."""

    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4))
        self.repeated = nn.ModuleList([block] * 3)
        self.grid = nn.ModuleList(nn.ModuleList(nn.Linear(2 + n, 3 + m) for n in range(3)) for m in range(2))
        self.named = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("_conv", "class", "code", "é x", "x", "$y")})
        self.named["x"].bias.requires_grad_(False)
        self.named["code"].weight = self.named["_conv"].weight
        self.scalars = nn.ParameterList(nn.Parameter(torch.tensor(float(n))) for n in range(3))
        self.packed = nn.Parameter(torch.arange(6, dtype=torch.uint8), requires_grad=False)
        self.wide = nn.Parameter(torch.rand(5, dtype=torch.float64))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.wrapped = checkpoint_wrapper(nn.Linear(3, 3))
        self.first, self.second = (Stepped(size) for size in (3, 7))
        self.third = self.second

    def get_extra_state(self):
        return {"step": 0}


class Stepped(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.rates = nn.Parameter(torch.rand(size).log())
        self.register_buffer("steps", torch.arange(size) * 2, persistent=False)
        self.table = torch.linspace(0, 1, size).cos()
        self.register_buffer("turns", torch.polar(torch.ones(size), torch.arange(size) / 3), persistent=False)


def on_meta(build):
    with torch.device("meta"):
        return build()


def test_any_module_keeps_its_keys_ties_and_frozen_parameters(tmp_path):
    class Stateless(Odd):
        get_extra_state = nn.Module.get_extra_state

    analysis = captured(Stateless)

    assert not analysis.diagnostics
    assert_same_start(analysis.plan, Stateless, tmp_path)


@pytest.mark.parametrize("is_emptied", [False, True])
def test_fill_gives_the_tensors_outside_the_state_dict_their_values(kiln, caplog, is_emptied):
    manifest = kiln.compile(modelkiln.capture(Odd), ["recipe"]).manifest
    module, real = on_meta(Odd), Odd()
    kiln.fill(module.to_empty(device="cpu") if is_emptied else module, manifest)

    assert not caplog.messages
    assert torch.equal(module.second.steps, real.second.steps)
    assert torch.equal(module.second.table, real.second.table)
    torch.testing.assert_close(module.second.turns, real.second.turns)
    assert torch.equal(module.wrapped.weight, kiln.read_tensors(manifest, ["wrapped.weight"])["wrapped.weight"])


def test_what_a_spec_cannot_hold_is_named_at_capture_and_by_fill(kiln, caplog):
    def build():
        module = nn.Linear(2, 2)
        module.register_buffer("noise", torch.randn(3), persistent=False)
        module.masks = [torch.ones(2)]
        return module

    result, module = kiln.compile(modelkiln.capture(build), ["recipe"]), on_meta(build)

    assert [each.message for each in result.warnings] == [
        "the first values of noise are random, and in no state dict: the spec leaves it out, so give it "
        "values before calling fill"
    ]
    with pytest.raises(LoadError, match="noise is on meta, and no build stores it"):
        kiln.fill(module, result.manifest)
    module.noise = build().noise
    kiln.fill(module, result.manifest)
    assert caplog.messages == [
        "no build stores the attribute masks, still on meta; give it values before the module runs"
    ]


def test_a_70b_llama_is_a_page_and_needs_no_memory(kiln):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes)
    capture = modelkiln.capture(lambda: transformers.LlamaForCausalLM(config))
    manifest = kiln.compile(capture, ["recipe"]).manifest

    assert manifest.parameter_count == 70_553_706_496
    assert manifest.portable
    assert len(kiln.convert(capture, "yaml").text.splitlines()) < 50


def test_transformers_llama_starts_alike_on_1_2_and_4_ranks_and_the_example_trains(tmp_path):
    pytest.importorskip("transformers")
    from tests.capture import own_model_ranks as ranks

    builders = [partial(ranks.EXAMPLE["build"], tied) for tied in (False, True)]
    (folder := tmp_path / "ranks").mkdir()
    with serving(tmp_path) as server, Client(server["address"]) as kiln:
        manifests = [kiln.compile(modelkiln.capture(each), ["python", "recipe"]).manifest for each in builders]
        environment = {"MODELKILN_SERVER": server["address"], "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        digests = [each.digest for each in manifests]
        printed = succeed(sys.executable, Path(ranks.__file__), folder, *digests, env=environment)
        wholes = [kiln.load(each).state_dict() for each in manifests]

    for tied, (build, whole) in enumerate(zip(builders, wholes, strict=True)):
        assert_same_start(captured(build).plan, build, tmp_path)
        (reference := build()).load_state_dict(whole)
        saved = [torch.load(path) for path in folder.glob(f"{tied}-*")]
        assert len(saved) == 1 + 2 * 2 + 3 * 4
        for state, logits in saved:
            torch.testing.assert_close(state, dict(whole), rtol=0, atol=0)
            torch.testing.assert_close(logits, reference(ranks.TOKENS).logits)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[2] < losses[0]
    assert losses[3:] == pytest.approx(losses[:3], abs=1e-4)
