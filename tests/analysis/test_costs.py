"""A count of multiply-accumulates that is too long to multiply out is still reported, and exactly."""

import pytest

from modelkiln_service.plan.outline import outline
from tests.support import planned

ATTENTIONS = {
    "layer": {"id": "a", "type": "TransformerEncoderLayer", "params": {"nhead": 2, "batch_first": True}},
    "attention": {"id": "a", "type": "MultiheadAttention", "params": {"num_heads": 2, "batch_first": True}},
    "function": {"id": "a", "expr": "scaled_dot_product_attention(t, t, t)"},
    "choice": {"id": "a", "expr": "t @ transpose(t, 1, 2) @ t if training else t @ (transpose(t, 1, 2) @ t)"},
}


def video_model(attention, shape):
    nodes = [{"id": "t", "expr": "transpose(flatten(x, 2), 1, 2)"}, attention]
    stages = []
    for n, (kernel, stride) in enumerate([(7, 4), (3, 2), (3, 2), (3, 2)]):
        params = {"out_channels": 8, "kernel_size": kernel, "stride": stride}
        stages += [{"id": f"down{n}", "type": "Conv3d", "params": params}, {"id": f"attend{n}", "type": "Attend"}]
    blocks = {"Attend": {"nodes": [*nodes, {"expr": "reshape_as(transpose(a, 1, 2), x)"}]}}
    return {"modelkiln": 1, "inputs": {"x": {"shape": shape}}, "blocks": blocks, "nodes": stages}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_long_cost_is_that_of_the_model_with_fixed_sizes(name):
    sizes = {"B": 2, "D": 70, "H": 201, "W": 133}
    fixed = planned(video_model(ATTENTIONS[name], [2, 3, 70, 201, 133]))
    spec = video_model(ATTENTIONS[name], ["B", 3, "D", "H", "W"])
    assert planned(spec, sizes=sizes).macs == fixed.macs
    for plan in (planned(spec), planned(spec, sizes={"D": 70})):
        assert eval(str(plan.macs), dict(sizes)) == fixed.macs
        assert [eval(str(row.macs), dict(sizes)) for row in outline(plan)] == [row.macs for row in outline(fixed)]
