"""What the fillers of expressions cost, and how they treat a tensor's copies."""

import tracemalloc

import numpy as np
import pytest
import torch

from modelkiln.errors import LoadError
from modelkiln.weights.batches import Part, Piece
from modelkiln.weights.boxes import Box
from modelkiln.weights.derived import expression_filler
from modelkiln.weights.recipe import Copy, RecipeTensor
from modelkiln_service.weights.key_rules import apply_key_rules
from tests.key_rules.support import Mapped, assert_same, header, made, rules_of

SIDE = 1 << 20
TURN = {"permute": [1, 0]}


@pytest.mark.parametrize(
    ("steps", "table", "slices"),
    [
        ([TURN], {"w": header("bfloat16", SIDE, SIDE)}, []),
        ([TURN, *[{"cast": "float64"}, {"cast": "float32"}] * 7], {"w": header("float32", SIDE, SIDE)}, []),
        ([TURN], {"w": header("float8_e4m3fn", SIDE, SIDE), "w_scale": header("float32", SIDE >> 7, SIDE >> 7)}, []),
        (
            [{"add": 1}],
            {"w_blocks": header("uint8", SIDE, SIDE >> 5, 16), "w_scales": header("uint8", SIDE, SIDE >> 5)},
            [slice(0, None, 999), slice(0, None, 999)],
        ),
    ],
)
def test_memory_does_not_grow_with_the_tensor(steps, table, slices):
    expression = apply_key_rules(rules_of([{"from": "w", "steps": steps}]), table, {"w"}).tensors["w"]
    box, out = Box.of(expression.shape, slices), np.empty(1 << 18, np.float32)
    filler = expression_filler(expression, "float32", lambda stored, dtype: lambda runs, out: out.fill(0), box)
    tracemalloc.start()
    try:
        Piece(Part(box, "float32", filler), 0, 0, len(out)).fill(out)
        assert tracemalloc.get_traced_memory()[1] < 256 << 20
    finally:
        tracemalloc.stop()


def test_a_large_transposed_tensor_is_read_once_by_several_threads():
    tensor = torch.randn(1500, 1100, generator=torch.Generator().manual_seed(0))
    mapped, sizes = Mapped([{"from": "w", "steps": [TURN]}], {"w": tensor}), []
    mapped.reader = lambda file: lambda start, stop: (sizes.append(stop - start), mapped.files["w"][start:stop])[1]
    assert_same(mapped.read("w", threads=4), tensor.T)
    assert sum(sizes) == tensor.nbytes


def test_a_copy_is_compared_within_the_box():
    tensor = torch.arange(12.0).view(4, 3)
    mapped = Mapped([], {"embed": tensor, "head": tensor.index_fill(0, torch.tensor(3), 0).half()})
    tied = RecipeTensor(
        "embed", (), "float32", (4, 3), mapped.tensors["embed"], (Copy("head", mapped.tensors["head"]),)
    )
    assert_same(made(tied.filler(mapped.reader), Box.of((4, 3), [slice(3)]), "float32"), tensor[:3])
    with pytest.raises(LoadError, match="embed and head are one tensor in the model, and differ in the checkpoint"):
        made(tied.filler(mapped.reader), Box.of((4, 3)), "float32")
