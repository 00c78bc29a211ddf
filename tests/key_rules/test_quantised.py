"""FP8 and MXFP4, judged by torch's float8 dtypes and by transformers."""

import random

import pytest
import torch

from modelkiln.weights.boxes import Box
from modelkiln.weights.derived import expression_filler
from modelkiln_service.weights.key_rules import apply_key_rules
from tests.key_rules.support import Everywhere, Mapped, assert_same, errors, header, made, random_slices, rules_of

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
CODES = torch.arange(256, dtype=torch.uint8)


def codes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(len(shape)))


def factors(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.1


def check_boxes(mapped, key, expected):
    rng = random.Random(0)
    assert list(mapped.tensors) == [key]
    assert_same(mapped.read(key), expected)
    for _ in range(12):
        slices = random_slices(rng, expected.shape)
        assert_same(mapped.read(key, slices, "bfloat16", batch_bytes=1002), expected[slices].bfloat16())


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E8M0])
def test_every_code_has_torchs_value(dtype):
    mapped = Mapped("[{from: w, steps: [{cast: float32}]}]", {"w": CODES.view(dtype)})
    assert_same(mapped.read("w"), CODES.view(dtype).float())


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_with_every_power_of_two(dtype):
    values, scales = CODES.repeat(256, 1).view(dtype), CODES[:, None].view(E8M0)
    assert_same(Mapped([], {"w": values, "w_scale_inv": scales}).read("w"), values.float() * scales.float())


@pytest.mark.parametrize(
    ("shape", "block", "rules"),
    [
        ((32, 48), (16, 16), "[]"),
        ((72, 37), (16, 8), "[]"),
        ((20, 9), (16, 4), "[{block_size: [16, 4]}]"),
        ((3, 20, 10), (1, 7, 3), "[{block_size: [7, 3]}]"),
        ((5, 3), (128, 128), "[{block_size: [128, 128]}]"),
        ((6, 64), (1, 32), "[{block_size: [128, 128]}]"),
        ((), (), "[]"),
    ],
)
def test_the_last_block_may_be_partial(shape, block, rules):
    values = codes(*shape).view(E4M3)
    spread = scales = factors(*(-(-size // each) for size, each in zip(shape, block, strict=True)))
    for axis, size in enumerate(block):
        spread = spread.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    check_boxes(Mapped(rules, {"a.weight": values, "a.weight_scale_inv": scales}), "a.weight", values.float() * spread)


@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1)])
def test_one_scale_for_the_tensor_or_for_each_row(shape):
    values, scales = codes(6, 6).view(E4M3), factors(*shape).bfloat16()
    tensors = {"a.weight": values, "a.weight_scale": scales, "a.input_scale": factors()}
    check_boxes(Mapped([], tensors, {"a.weight"}), "a.weight", values.float() * scales.float().reshape(-1, 1))


def test_experts_are_dequantised_before_they_are_stacked():
    values, scales = codes(3, 8, 8).view(E4M3), factors(3, 2, 2)
    tensors = {f"e.{e}.w{end}": each[e] for e in range(3) for end, each in [("", values), ("_scale_inv", scales)]}
    expected = values.float() * scales.repeat_interleave(4, 1).repeat_interleave(4, 2)
    check_boxes(Mapped("[{from: 'e.{e}.w', to: w, steps: [{stack: e}]}]", tensors), "w", expected)


def test_a_rule_names_unusual_scales_and_leaves_other_weights_alone():
    tensors = {"a.weight": codes(4, 4).view(E4M3), "a.s": factors(1, 1), "norm.weight": factors(4)}
    mapped = Mapped("[{from: ['*.weight', '*.s'], to: '*.weight', steps: [{dequantise: fp8}]}]", tensors)
    assert_same(mapped.read("a.weight"), tensors["a.weight"].float() * tensors["a.s"])
    assert_same(mapped.read("norm.weight"), tensors["norm.weight"])


def test_mxfp4_has_the_low_nibble_first():
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    numbers, scales = torch.cat([numbers, -numbers]), codes(4, 4, low=100, high=150)
    pairs = torch.stack([numbers[CODES.long() % 16], numbers[CODES.long() // 16]], 1)
    expected = (pairs.view(4, 4, 32) * scales.view(E8M0).float()[..., None]).flatten(1)
    check_boxes(Mapped([], {"w_blocks": CODES.view(4, 4, 16), "w_scales": scales}, {"w"}), "w", expected)


@pytest.mark.integration
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.uint8, E8M0])
def test_fp8_is_what_transformers_gives(scale_dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = codes(2, 64, 96).view(E4M3)
    scales = factors(2, 4, 3).to(scale_dtype) if scale_dtype.itemsize > 1 else codes(2, 4, 3).view(scale_dtype)
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    check_boxes(Mapped([], {"w": values, "w_scale_inv": scales}), "w", expected)


@pytest.mark.integration
def test_mxfp4_is_what_transformers_gives():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = CODES.repeat(255).view(3, 85, 16, 16), CODES[:255].repeat_interleave(16).view(3, 85, 16)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    check_boxes(Mapped([], {"w_blocks": blocks, "w_scales": scales}, {"w"}), "w", expected)


@pytest.mark.parametrize(
    ("table", "slices"),
    [
        ({"w": header("float8_e4m3fn", 1024, 2048), "w_scale_inv": header("float32", 8, 16)}, [slice(0, 1024)] * 2),
        ({"w_blocks": header("uint8", 2, 512, 64, 16), "w_scales": header("uint8", 2, 512, 64)}, [slice(0, 256)] * 3),
        ({"w": header("float8_e4m3fn", 10**6, 4096), "w_scale": header("uint8", 10**6, 128)}, [slice(0, None, 9999)]),
    ],
)
def test_a_box_asks_for_little_more_than_its_values(table, slices):
    expression, asked = apply_key_rules([], table, {"w"}).tensors["w"], []

    def leaf(stored, dtype):
        return lambda runs, out: (asked.append(runs.size), out.fill(0))

    box = Box.of(expression.shape, slices)
    made(expression_filler(expression, "float32", leaf, box), box, "float32")
    assert 1 < sum(asked) / (box.size / 2 if "w_blocks" in table else box.size) < 1.07


STATE = "state their size in a key rule, such as {block_size: [128, 128]}"
CANNOT = "w cannot be made from the checkpoint: for w, cannot"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"w": header("float8_e4m3fn", 4, 4), "v": header("float8_e4m3fn", 4)},
            "the checkpoint has w as float8_e4m3fn, with no scale (and 1 more) | "
            "name its scales in a key rule with {dequantise: fp8}, or use {cast: float32} if it needs none",
        ),
        (
            {"w": header("float8_e4m3fn", 200, 4), "w_scale_inv": header("float32", 2, 1)},
            f"{CANNOT} tell whether the scales float32[2, 1] of float8_e4m3fn[200, 4] are for blocks of 100 or 128: "
            + STATE,
        ),
        (
            {"w": header("float8_e4m3fn", 4, 4), "w_scale_inv": header("float32", 5, 1)},
            f"{CANNOT} divide float8_e4m3fn[4, 4] into blocks for the scales float32[5, 1]: {STATE}",
        ),
        (
            {"w": header("float8_e4m3fn", 4, 4), "w_scale_inv": header("int32", 1, 1)},
            f"{CANNOT} dequantise float8_e4m3fn[4, 4] with the scales int32[1, 1] as FP8",
        ),
    ],
)
def test_scales_that_are_missing_or_unclear_are_refused(table, message):
    assert errors(apply_key_rules, rules_of([]), table, Everywhere()) == [message]
