"""Every preset, with every built-in layer in each of its slots."""

import runpy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modelkiln import torch_compat
from modelkiln_service.example_inputs import integers_below, seeded_inputs
from modelkiln_service.registry import built_in
from modelkiln_service.shapes import evaluate
from tests.support import EXAMPLES, REGISTRY, ROOT, analysed, built, module_of, planned

SMALL = {
    "llama": {"vocab": 64, "width": 36, "hidden": 48, "depth": 2, "heads": 3, "kv_heads": 1},
    "vit": {"image_size": 32, "depth": 2},
}
SIZES = {"B": 2, "T": 7, "N": 6, "E": 9, "H": 32, "W": 40}


def slot_values(name):
    """Each slot in turn, with the others at their defaults."""
    for param in REGISTRY.preset(name).params:
        if param.role:
            layers = [entry.name for entry in built_in.layers() if entry.role == param.role]
            yield from ({param.name: value} for value in layers + [None] * param.optional if value != param.default)


def inputs_for(plan):
    torch.manual_seed(0)  # For the models that draw.
    return seeded_inputs(plan.inputs, SIZES, booleans=integers_below(4), integers=integers_below(4))


def take_a_step(plan, model):
    inputs = inputs_for(plan)
    results = model(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    for result, promised in zip(results, plan.outputs.values(), strict=True):
        assert list(result.shape) == [evaluate(size, SIZES) for size in promised.shape]
        assert result.dtype is getattr(torch, promised.dtype)
    sum(result.square().mean() for result in results).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())
    before = [parameter.detach().clone() for parameter in model.parameters()]
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(name, each) for name in built_in.preset_names() for each in (SMALL.get(name, {}), *slot_values(name))],
    ids=str,
)
def test_validates_scripts_and_takes_a_training_step(name, overrides):
    analysis = analysed(REGISTRY.preset(name), overrides=overrides)
    assert analysis.diagnostics == ()
    take_a_step(analysis.plan, torch_compat.script(module_of(analysis.plan)))


@pytest.mark.parametrize("name", [name for name in built_in.preset_names() if name != "resnet50"])
def test_trains_in_bfloat16(name):
    plan = planned(REGISTRY.preset(name), overrides=SMALL.get(name), dtype="bfloat16")
    take_a_step(plan, module_of(plan))


@pytest.mark.parametrize("name", built_in.preset_names())
def test_parameters_and_multiply_accumulates_are_torchs(name):
    plan = planned(REGISTRY.preset(name))
    with torch.device("meta"):
        model = module_of(plan)
    assert plan.parameter_count == sum(parameter.numel() for parameter in model.parameters())
    # Which edges are loops depends on the data, so a graph model needs real tensors.
    device = "cpu" if name.startswith("gnn") else "meta"
    model, inputs = model.to_empty(device=device), [tensor.to(device) for tensor in inputs_for(plan)]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs)
    assert 2 * evaluate(plan.root.totals.macs, SIZES) == counter.get_total_flops()


@pytest.mark.parametrize("name", ["llama", "resnet50"])
def test_a_preset_that_is_also_an_example_is_the_same_file(name):
    preset = ROOT / "service/modelkiln_service/catalog/library/presets" / f"{name}.yaml"
    assert preset.read_bytes() == (EXAMPLES / f"{name}.yaml").read_bytes()


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_a_unet_of_any_depth(depth):
    plan = planned(REGISTRY.preset("unet"), overrides={"depth": depth, "width": 2})
    assert plan.constraints.describe() == [f"{side} % {2**depth} == 0" for side in "HW" if depth]
    assert module_of(plan)(torch.randn(2, 3, 32, 64)).shape == (2, 2, 32, 64)


def test_without_a_head_the_last_convolution_gives_the_logits():
    model = built(REGISTRY.preset("gnn_node_classifier"), overrides={"head": None, "conv": {"name": "gat", "heads": 8}})
    assert list(model.state_dict())[-1] == "layers.1.convolve.lin.weight"
    assert model.layers[1].convolve.lin.out_features == 8


@pytest.mark.parametrize(("small", "large"), [("tiny_gpt", "tiny_reward_model"), ("gnn_encoder", "gnn_pretrainer")])
def test_weights_carry_over_between_related_presets(small, large):
    found = built(REGISTRY.preset(large)).load_state_dict(built(REGISTRY.preset(small)).state_dict(), strict=False)
    assert set(found.unexpected_keys) <= {"head.weight"}


def test_a_reward_ignores_padding_on_either_side():
    model, tokens = built(REGISTRY.preset("tiny_reward_model")), torch.tensor([[5, 6, 7]])
    padded = torch.tensor([[5, 6, 7, 0, 0], [0, 0, 5, 6, 7]])
    torch.testing.assert_close(model(padded, (padded != 0).long()), model(tokens).expand(2))


def test_a_mixture_is_the_weighted_sum_of_each_tokens_best_experts():
    mixture, x = built(REGISTRY.preset("moe")).layers[0].mixture, torch.randn(1, 5, 64)
    for token, actual in zip(x[0], mixture(x)[0][0], strict=True):
        scores, chosen = mixture.router(token).topk(2)
        expected = sum(gate * mixture.experts[n](token) for gate, n in zip(scores.softmax(0), chosen, strict=True))
        torch.testing.assert_close(actual, expected)


def test_a_vae_samples_only_in_training_and_reports_its_divergence():
    model, x = built(REGISTRY.preset("vae")), torch.rand(3, 784)
    reconstruction, mean, log_variance, kl = model(x)
    assert not torch.equal(reconstruction, model(x)[0])
    assert torch.equal(model.eval()(x)[0], model(x)[0])
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    torch.testing.assert_close(
        kl, torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum(1)
    )


def test_the_loss_falls_in_every_run_of_the_ablation(kiln):
    losses = runpy.run_path(str(EXAMPLES / "ablation.py"))["ablate"](kiln, steps=20)
    assert len(losses) == 6
    assert all(run[-1] < 0.8 * run[0] for run in losses.values())
