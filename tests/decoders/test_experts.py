"""Sparse mixtures of experts: against transformers, on each path through `grouped_mm`, and what they cost."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from modelkiln import torch_compat
from modelkiln_service.plan.active_parameters import active_parameter_count
from modelkiln_service.shapes import evaluate
from tests.decoders.support import FORMATS, assert_matches, give_weights, opened
from tests.formulas.families import decoders as plain
from tests.support import REGISTRY, analysed, built, module_of, planned

GPT_OSS = Path(__file__).parent / "gpt_oss_experts.yaml"


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("hidden", [8, 5], ids=["aligned", "unaligned"])
def test_the_preset_is_the_mixtral_of_transformers(format_name, hidden, tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    plan = planned(REGISTRY.preset("sparse_moe"), overrides={"width": 16, "hidden": hidden, "depth": 1})
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": hidden, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=4, rope_theta=1e4)
    config._experts_implementation = "eager"
    ours, theirs = opened(plan, format_name, tmp_path), give_weights(MixtralForCausalLM(config), plan)
    torch.manual_seed(0)
    # The last leaves all experts but two without a token.
    for tokens in (torch.randint(256, (1, 1)), torch.randint(256, (3, 40)), torch.zeros(2, 5, dtype=torch.int64)):
        assert_matches(ours, [tokens], theirs, theirs(tokens).logits)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("width", [16, 7])
def test_experts_with_biases_are_those_of_gpt_oss(format_name, width, tmp_path):
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    plan = planned(GPT_OSS, overrides={"width": width})
    config = GptOssConfig(hidden_size=width, intermediate_size=8, num_local_experts=5, num_experts_per_tok=3)
    config._experts_implementation = "eager"
    ours, theirs = opened(plan, format_name, tmp_path), give_weights(GptOssMLP(config), plan)
    torch.manual_seed(0)
    for shape in ((1, 1), (2, 33)):
        x = torch.randn(*shape, width, requires_grad=True)
        assert_matches(ours, [x], theirs, theirs(x)[0], x, tolerance=1e-4)


def product(inner=8, outer=8, dtype="float32"):
    inputs = {"x": {"shape": ["R", inner]}, "w": {"shape": [3, inner, outer]}, "offs": {"shape": [3], "dtype": "int32"}}
    return built({"modelkiln": 1, "inputs": inputs, "nodes": [{"expr": "grouped_mm(x, w, offs)"}]}, dtype=dtype)


def operators(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(("inner", "outer"), [(8, 16), (4, 12), (3, 8), (8, 1)])
def test_each_width_and_dtype_takes_a_path_that_trains(inner, outer, dtype):
    model, offs = product(inner, outer, dtype), torch.tensor([3, 3, 7], dtype=torch.int32)
    torch.manual_seed(0)
    x, w = (torch.randn(shape).to(getattr(torch, dtype)).requires_grad_() for shape in [(7, inner), (3, inner, outer)])
    is_aligned = dtype != "float64" and not (inner * x.element_size() % 16 or outer * x.element_size() % 16)
    assert ("aten::_grouped_mm" in operators(lambda: model(x, w, offs))) == is_aligned
    # These give the product gradients that are expanded, transposed and sliced.
    losses = [torch.sum, lambda y: (y.T * torch.arange(7)).sum(), lambda y: torch.cat([y[:, :1], y], 1).square().sum()]
    for loss in losses:
        results = [run(x, w, offs) for run in (model, plain.grouped_mm)]
        gradients = [torch.autograd.grad(loss(y), [x, w]) for y in results]
        close = {"rtol": 0.05, "atol": 0.3} if x.element_size() == 2 else {}
        torch.testing.assert_close(*zip(results, gradients, strict=True), **close)


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_slice_of_few_rows_trains(rows):
    x, w = torch.randn(rows, 9, requires_grad=True), torch.randn(3, 8, 8, requires_grad=True)
    offs = torch.tensor([0, rows, rows], dtype=torch.int32)
    results = [torch.cat([run(x[:, :8], w, offs), x[:, :1]], 1) for run in (product(), plain.grouped_mm)]
    torch.testing.assert_close(*([y, torch.autograd.grad(y.square().sum(), [x, w])] for y in results))


@pytest.mark.integration
def test_it_compiles_as_one_graph_in_bfloat16():
    model, offs = product(dtype="bfloat16"), torch.tensor([1, 4, 5], dtype=torch.int32)
    x, w = torch.randn(5, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16().requires_grad_()

    def loss():
        return model(x, w, offs).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(), w), torch.autograd.grad(loss(), w))


def test_a_mixture_that_fails_is_reported_once():
    (diagnostic,) = analysed(
        REGISTRY.preset("tiny_gpt"), overrides={"ffn": {"name": "sparse_swiglu", "top_k": 9}}
    ).diagnostics
    assert "to be at least 9, and it is 8" in diagnostic.message


def test_autocast_reaches_the_product():
    x, w, offs = torch.randn(5, 8), torch.randn(3, 8, 8, requires_grad=True), torch.tensor([1, 4, 5], dtype=torch.int32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = product()(x, w, offs)
    torch.testing.assert_close(actual, plain.grouped_mm(x.bfloat16(), w.bfloat16(), offs))
    assert torch.autograd.grad(actual.sum(), w)[0].dtype is torch.float32


def test_a_trace_routes_each_call_afresh():
    model = built(GPT_OSS)
    with pytest.warns((torch.jit.TracerWarning, DeprecationWarning, FutureWarning)):
        traced = torch_compat.trace(model, (torch.randn(2, 3, 16),))
    x = torch.randn(3, 9, 16)
    torch.testing.assert_close(traced(x), model(x))


def test_an_expert_that_does_not_exist_is_an_error():
    inputs = {"x": {"shape": ["N", 4]}, "chosen": {"shape": ["N", 1], "dtype": "int64"}}
    model = built({"modelkiln": 1, "inputs": inputs, "nodes": [{"expr": "dispatch(x, chosen, 3)[0]"}]})
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(torch.ones(1, 4), torch.tensor([[3]]))


def test_work_follows_the_experts_that_are_used():
    flops = {}
    for n_experts in (4, 64):
        plan = planned(GPT_OSS, overrides={"n_experts": n_experts, "width": 7})
        with FlopCounterMode(display=False) as counter:
            module_of(plan)(torch.randn(2, 50, 7))
        assert counter.get_total_flops() == 2 * evaluate(plan.macs, {"B": 2, "T": 50})
        flops[n_experts] = sum(counter.get_flop_counts()["Model.experts"].values())
    assert flops[4] == flops[64]


def test_mixtral_8x7b_has_its_published_counts(kiln, server_address):
    from modelkiln.cli import app

    sizes = {"vocab": 32000, "width": 4096, "hidden": 14336, "depth": 32, "heads": 32}
    report = kiln.validate(
        "sparse_moe", overrides=sizes | {"attention": {"name": "causal_self_attention", "n_kv_heads": 8}}
    )
    assert (report.parameter_count, report.active_parameter_count) == (46_702_792_704, 12_879_925_248)
    assert kiln.validate("moe").active_parameter_count == 262_976
    for command in ("validate", "show"):
        printed = CliRunner().invoke(app, [command, "sparse_moe", "--server", server_address]).output
        assert "165,184" in printed


@pytest.mark.parametrize(
    ("nodes", "active"),
    [
        (["grouped_mm(r.rows, w, r.offs)"], 32),
        (["grouped_mm(r.rows, w, dispatch(x, i[:, :1], 8)[1])"], 16),
        (["transpose(w, 1, 2) * 2", "grouped_mm(r.rows, n0, r.offs)"], 32),
        (["grouped_mm(r.rows, w, r.offs) + sum(w)"], 128),
        (["grouped_mm(r.rows, w, r.offs)", "n0 @ w[0]"], 128),
        (["grouped_mm(r.rows, w, int(arange(8)))"], 128),
    ],
)
def test_a_stack_is_sparse_only_if_every_use_of_it_is(nodes, active):
    inputs = {"x": {"shape": ["N", 4]}, "i": {"shape": ["N", 2], "dtype": "int64"}}
    first = [{"id": "w", "type": "Parameter", "params": {"shape": [8, 4, 4]}}, {"id": "r", "expr": "dispatch(x, i, 8)"}]
    spec = {
        "modelkiln": 1,
        "inputs": inputs,
        "nodes": first + [{"id": f"n{n}", "expr": e} for n, e in enumerate(nodes)],
    }
    assert active_parameter_count(planned(spec)) == active


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"top_k": 6}, "to be at least 6, and it is 5"),
        ({"experts.down_proj.shape": [5, 16, 8]}, "cannot multiply rows of 8 features by matrices of 16 by 8"),
        ({"experts.down_proj.shape": [4, 8, 16]}, "wants offs, one for each matrix, of shape [4], and has [5]"),
    ],
)
def test_mistakes(overrides, message):
    (diagnostic,) = analysed(GPT_OSS, overrides=overrides).diagnostics
    assert message in diagnostic.message
