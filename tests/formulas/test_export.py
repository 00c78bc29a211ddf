"""A function that a format lacks is reported by its node, and the other formats are still delivered."""

import pytest
import torch


@pytest.mark.integration
def test_what_onnx_lacks_is_reported_by_node_and_is_in_pt2(kiln, tmp_path):
    nodes = [{"id": "fine", "expr": "tanh(x)"}, {"id": "odd", "expr": "erfinv(fine)"}]
    result = kiln.compile({"modelkiln": 1, "inputs": {"x": {"shape": ["B"]}}, "nodes": nodes}, ["pt2", "onnx"])
    assert [(failure.code, failure.node) for failure in result.failures] == [("format-unsupported", "odd")]
    result.save(tmp_path)
    x = torch.linspace(-2, 2, 9)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), x.tanh().erfinv())
