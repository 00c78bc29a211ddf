"""Presets in pt2 and ONNX files give what the module gives, at sizes that the export never saw."""

import pytest
import torch

pytestmark = pytest.mark.integration

TOKENS = torch.arange(33).reshape(3, 11)
PADDED = TOKENS, torch.tensor([[1] * 11, [1] * 7 + [0] * 4, [0] * 4 + [1] * 7])
GRAPH = torch.linspace(-2, 2, 13 * 16).reshape(13, 16).sin(), torch.arange(58).reshape(2, 29) ** 2 % 12


@pytest.mark.parametrize(
    ("name", "overrides", "inputs"),
    [
        ("tiny_reward_model", {"depth": 1, "kv_heads": 2}, PADDED),
        ("moe", {"depth": 1}, (TOKENS,)),
        ("gnn_encoder", {"conv": "gcn"}, GRAPH),
        ("gnn_encoder", {"conv": "sage"}, GRAPH),
        ("gnn_encoder", {"conv": {"name": "gat", "heads": 4}}, GRAPH),
        ("unet", {"depth": 2, "width": 2}, (torch.linspace(-9, 9, 1440).reshape(1, 3, 12, 40).sin(),)),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else str(value),
)
def test_exports_agree_with_the_module(kiln, tmp_path, name, overrides, inputs):
    import onnxruntime

    result = kiln.compile(name, formats=["pt2", "onnx"], mode="eval", overrides=overrides)
    assert result.failures == []
    result.save(tmp_path)
    expected = kiln.load(name, overrides=overrides).eval()(*inputs)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(*inputs), expected)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
    converted = tuple(map(torch.as_tensor, session.run(None, feed)))
    torch.testing.assert_close(converted if len(converted) > 1 else converted[0], expected, atol=1e-4, rtol=1e-4)
