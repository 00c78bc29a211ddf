"""What only shows when layers are wired together, or called with less than they could take."""

import pytest
import torch

from modelkiln import torch_compat
from tests.catalog.case import Case
from tests.support import analysed, built, module_of, planned

UNPOOLING = """
modelkiln: 1
inputs:
  x: {shape: [B, 2, H, W]}
nodes:
  - {id: pool, type: MaxPool2d, params: {kernel_size: 2}}
  - {type: MaxUnpool2d, inputs: [pool, pool.indices%s], params: {kernel_size: 2}}
"""


def test_unpooling_requires_the_sizes_that_its_indices_point_into():
    assert planned(UNPOOLING % "").constraints.describe() == ["H % 2 == 0", "W % 2 == 0"]
    (found,) = analysed((UNPOOLING % "").replace("H, W", "5, 5")).diagnostics
    assert found.message.endswith("unpools to [4, 4], and pool.indices gives places in [5, 5]")


def test_unpooling_to_the_size_of_the_pools_input_takes_odd_sizes():
    plan = planned(UNPOOLING % ", x")
    assert plan.constraints.describe() == ["H >= 2", "W >= 2"]
    x = torch.rand(1, 2, 5, 7)
    y = torch_compat.script(module_of(plan))(x)
    assert (y != 0).sum() == 2 * 2 * 3
    assert torch.equal(y[y != 0], x[y != 0])


def test_inplace_cannot_corrupt_a_branch():
    model = built("""
        modelkiln: 1
        inputs:
          x: {shape: [2]}
        nodes:
          - {id: relu, type: ReLU, params: {inplace: true}}
          - {type: Add, inputs: [relu, x]}
    """)
    assert model(torch.tensor([-1.0, 1.0])).tolist() == [-1, 2]


def test_squeeze_keeps_a_batch_that_happens_to_be_one():
    assert built(Case("Squeeze", {}, {"input": ["B", 1, 3]}).spec())(torch.ones(1, 1, 3)).shape == (1, 3)


@pytest.mark.parametrize(
    ("name", "params", "ports"),
    [
        ("MultiheadAttention", {"num_heads": 2, "is_causal": True}, ["query"]),
        ("MultiheadAttention", {"num_heads": 2, "is_causal": True, "add_bias_kv": True}, ["query"]),
        ("TransformerEncoder", {"nhead": 2, "num_layers": 1, "dim_feedforward": 8, "is_causal": True}, ["src"]),
        ("TransformerDecoderLayer", {"nhead": 2, "tgt_is_causal": True, "memory_is_causal": True}, ["tgt", "memory"]),
    ],
)
def test_a_causal_flag_hides_the_future_on_torchs_fast_path_too(name, params, ports):
    model = built(Case(name, params | {"batch_first": True}, {port: ["B", "T", 4] for port in ports}).spec()).eval()
    x = torch.randn(2, 5, 4)
    changed = torch.cat([x[:, :3], torch.randn(2, 2, 4)], dim=1)
    with torch.no_grad():
        before, after = model(*[x] * len(ports)), model(*[changed] * len(ports))
    torch.testing.assert_close(before[:, :3], after[:, :3])
    assert not torch.allclose(before[:, 3:], after[:, 3:])


def test_optional_inputs_may_be_none_at_run_time():
    model = built("""
        modelkiln: 1
        inputs:
          x: {shape: [B, T, 4]}
          memory: {shape: [B, T, 4], optional: true}
          padding: {shape: [B, T], dtype: bool, optional: true}
          h: {shape: [1, B, 4], optional: true}
          c: {shape: [1, B, 4], optional: true}
        nodes:
          - id: attend
            type: MultiheadAttention
            inputs: {query: x, key: memory, key_padding_mask: padding}
            params: {num_heads: 2, batch_first: true, is_causal: true}
          - {id: lstm, type: LSTM, inputs: [attend, h, c], params: {hidden_size: 4, batch_first: true}}
    """)
    x, state = torch.randn(2, 3, 4), torch.zeros(1, 2, 4)
    for module in (model, torch_compat.script(model)):
        torch.testing.assert_close(module(x), module(x, x, torch.zeros(2, 3, dtype=torch.bool), state, state))
        with pytest.raises((ValueError, torch.jit.Error), match="both h_0 and c_0"):
            module(x, None, None, state)


def test_a_split_of_a_free_axis_gives_the_pieces_that_are_read():
    plan = planned(
        Case("Split", {"split_size_or_sections": 4, "dim": 1}, {"input": ["B", "T"]}, reads=("0", "1")).spec()
    )
    assert plan.constraints.describe() == ["T >= 5"]
    assert [str(tensor) for tensor in plan.outputs.values()] == ["float32[B, 4]", "float32[B, min(T - 4, 4)]"]
    model = torch_compat.script(module_of(plan))
    assert [[piece.size(1) for piece in model(torch.ones(1, length))] for length in (6, 13)] == [[4, 2], [4, 4]]


@pytest.mark.parametrize(
    ("shape", "pool", "target", "constraint"),
    [
        (["T"], 1, [-1, 16000], "T % 16000 == 0"),
        (["B", "D"], 1, [-1, 3, 224, 224], "(B * D) % 150528 == 0"),
        ([1, "H"], 160, [-1, 100], "(H // 160) % 100 == 0"),
    ],
)
def test_a_reshape_to_large_rows_is_a_constraint_that_real_sizes_meet(shape, pool, target, constraint):
    nodes = [{"type": "MaxPool1d", "params": {"kernel_size": pool}}] if pool > 1 else []
    nodes.append({"type": "Reshape", "params": {"shape": target}})
    plan = planned({"modelkiln": 1, "inputs": {"x": {"shape": shape}}, "nodes": nodes})
    assert constraint in plan.constraints.describe()
    sizes = plan.constraints.example()
    assert list(module_of(plan)(torch.zeros([sizes.get(size, size) for size in shape])).shape[1:]) == target[1:]
