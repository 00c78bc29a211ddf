"""The examples that use the chunked recurrences: against transformers, decoding, and in every format."""

import pytest
import torch

from tests.backends.support import LOADERS, build, eager
from tests.formulas.test_recurrences import CALLS, assert_near, drawn, trainable, with_gradients
from tests.support import EXAMPLES, built, planned

SMALL = {
    "mamba2": {"vocab": 50, "width": 12, "depth": 2, "heads": 6, "head_dim": 4, "groups": 2, "state_size": 5},
    "gated_delta_net": {"width": 12, "key_heads": 2, "value_heads": 4, "key_dim": 5, "value_dim": 3},
}


def example(name, dtype="float32", **overrides):
    torch.manual_seed(0)
    return built(EXAMPLES / f"{name}.yaml", overrides=SMALL[name] | overrides, dtype=dtype)


def tokens(name, batch, length):
    return torch.randint(50, (batch, length)) if name == "mamba2" else torch.randn(batch, length, 12)


def assert_same_training_step(ours, theirs, x, their_output=lambda result: result):
    with torch.no_grad():
        for weight in ours.parameters():
            weight += torch.randn_like(weight) / 4
    theirs.load_state_dict(ours.state_dict())
    found = []
    for model, output in ((ours, ours(x)[0]), (theirs, their_output(theirs(x)))):
        output.sin().sum().backward()
        found.append({"output": output} | {key: weight.grad for key, weight in model.named_parameters()})
    assert_near(*found, 2e-4)


@pytest.mark.integration
@pytest.mark.parametrize(("length", "groups", "chunk_size"), [(1, 1, 64), (37, 2, 8), (64, 6, 64), (200, 3, 64)])
def test_mamba2_is_transformers(length, groups, chunk_size):
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 12, "num_hidden_layers": 2, "num_heads": 6, "head_dim": 4}
    config = Mamba2Config(**sizes, n_groups=groups, state_size=5, tie_word_embeddings=True, use_cache=False)
    ours = example("mamba2", groups=groups, chunk_size=chunk_size)
    assert_same_training_step(ours, Mamba2ForCausalLM(config), tokens("mamba2", 2, length), lambda out: out.logits)


@pytest.mark.integration
@pytest.mark.parametrize(("length", "key_heads", "chunk_size"), [(1, 1, 64), (37, 2, 8), (64, 4, 64), (200, 2, 64)])
def test_the_gated_delta_net_is_transformers(length, key_heads, chunk_size):
    from transformers import Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    sizes = {"num_key_heads": key_heads, "num_value_heads": 4, "key_head_dim": 5, "value_head_dim": 3}
    config = Qwen3NextConfig(hidden_size=12, **{f"linear_{name}": size for name, size in sizes.items()})
    ours = example("gated_delta_net", key_heads=key_heads, chunk_size=chunk_size)
    assert_same_training_step(ours, Qwen3NextGatedDeltaNet(config, 0), tokens("gated_delta_net", 2, length))


def test_the_mamba2_example_has_the_parameters_of_mamba2_130m():
    assert planned(EXAMPLES / "mamba2.yaml").parameter_count == 128_989_632


def decoded(model, x, lengths, *states):
    outputs = []
    for piece in x.split(lengths, 1):
        output, *states = model(piece.contiguous(), *states)
        outputs.append(output)
    return torch.cat(outputs, 1), *states


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_decoding_gives_what_one_pass_gives(name, dtype, tolerance):
    model, x = example(name, dtype, chunk_size=4), tokens(name, 2, 11)
    x = x.to(getattr(torch, dtype)) if x.is_floating_point() else x
    expected = model(x)
    assert expected[-1].dtype is torch.float32
    for lengths in (1, [6, 1, 4]):
        torch.testing.assert_close(decoded(model, x, lengths), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
def test_one_file_of_mamba2_takes_the_prompt_and_each_later_token(tmp_path, format_name):
    plan = planned(EXAMPLES / "mamba2.yaml", overrides=SMALL["mamba2"] | {"depth": 1, "groups": 1})
    path, warnings = build(plan, format_name, tmp_path)
    assert [each.message for each in warnings if not each.message.startswith("the optional input")] == []
    file, model = LOADERS[format_name](path), eager(plan, tmp_path)
    for batch in (1, 3):
        x = tokens("mamba2", batch, 135)
        with torch.no_grad():
            expected = model(x)
            actual = decoded(file, x, [130, 1, 1, 3], *map(torch.zeros_like, expected[1:]))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def exported(kind, format_name, folder):
    """The function alone, as a file and as the eager module."""
    leading = {"A": [], "D": [], "state": ["B"]}
    inputs = {}
    for name, tensor in drawn(kind, 1).items():
        axes = leading.get(name, ["B", "T"])
        inputs[name] = {"shape": [*axes, *tensor.shape[len(axes) :]], "dtype": str(tensor.dtype)[len("torch.") :]}
    nodes, outputs = [{"id": "scan", "expr": CALLS[kind].format(64)}], {"y": "scan.output", "z": "scan.final_state"}
    plan = planned({"modelkiln": 1, "inputs": inputs, "nodes": nodes, "outputs": outputs})
    path, warnings = build(plan, format_name, folder)
    assert warnings == []
    return LOADERS[format_name](path), eager(plan, folder)


@pytest.mark.integration
@pytest.mark.parametrize("kind", CALLS)
def test_a_pt2_file_has_the_gradients(tmp_path, kind):
    file, model = exported(kind, "pt2", tmp_path)
    for batch, length in ((1, 1), (2, 64), (3, 150)):
        tensors = trainable(drawn(kind, length, batch=batch))
        tensors["ids"][0, 70:] = 1
        assert_near(*(with_gradients(each(*tensors.values()), tensors) for each in (file, model)), 1e-5)


@pytest.mark.integration
def test_onnx_solves_the_delta_rule_even_for_keys_that_are_all_alike(tmp_path):
    file, model = exported("delta", "onnx", tmp_path)
    for batch, length in ((1, 1), (2, 33), (1, 64), (3, 5000)):
        tensors = drawn("delta", length, batch=batch)
        tensors["ids"][0, 70:] = 1
        tensors["k"][0], tensors["rate"][0], tensors["g"][0] = 1, 1, 0
        torch.testing.assert_close(file(*tensors.values()), model(*tensors.values()), rtol=1e-4, atol=1e-4)
