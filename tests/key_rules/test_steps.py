"""Random chains of key rules, judged by the same steps in torch."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from modelkiln.weights import derived
from modelkiln.weights.boxes import Box
from modelkiln.weights.expressions import ELEMENT_BYTES
from modelkiln.weights.stored import stored_filler
from modelkiln_service.shapes import DType
from modelkiln_service.weights.saving import saved_tensors
from tests.key_rules.support import Mapped, assert_same, content, dtype_name, made, random_slices, rules_of

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
MOVES = ["rename", "split", "concatenate", "stack", "unstack", "reshape", "permute"]


class Chain:
    """A checkpoint, rules, and what torch makes of the two. `exact` keeps to the steps that lose nothing."""

    def __init__(self, seed, exact=False):
        self.rng, self.exact = random.Random(seed), exact
        self.generator = torch.Generator().manual_seed(seed)
        self.checkpoint, self.rules = {}, []
        shape = [self.rng.choice([0, *[1, 2, 3, 4, 6] * 6]) for _ in range(self.rng.randint(0, 4))]
        self.model = {"m.t": self.stored("m.t", shape, self.rng.choice(FLOATS))}
        for number in range(self.rng.randint(1, 7)):
            key = self.rng.choice(list(self.model))
            step = getattr(self, self.rng.choice([*MOVES, "permute", "cast", "add", "scale"]))
            self.model |= step(key, self.model.pop(key), f"m.t{number}")

    def stored(self, key, shape, dtype):
        values = torch.randn(tuple(shape), generator=self.generator, dtype=torch.float64) * 20
        self.checkpoint[key] = (values.round().clamp(-50, 50) + 0.5 if self.exact else values).to(dtype)
        return self.checkpoint[key]

    def rule(self, old, new, *steps):
        self.rules.append({"from": old, "to": new, "steps": list(steps)})

    def rename(self, key, tensor, new):
        self.rule(key.replace("m.", "*."), new.replace("m.", "*."))
        return {new: tensor}

    def split(self, key, tensor, new):
        if not tensor.ndim:
            return {key: tensor}
        axis = self.rng.randrange(-tensor.ndim, tensor.ndim)
        first = self.rng.randint(0, tensor.shape[axis])
        sizes, keys = [first, tensor.shape[axis] - first], [f"{new}a", f"{new}b"]
        self.rule(key, keys, {"split": axis if sizes[0] == sizes[1] else {"axis": axis, "sizes": sizes}})
        return dict(zip(keys, tensor.split(sizes, axis), strict=True))

    def concatenate(self, key, tensor, new):
        if not tensor.ndim:
            return {key: tensor}
        axis, shape = self.rng.randrange(-tensor.ndim, tensor.ndim), list(tensor.shape)
        shape[axis] = self.rng.randint(0, 4)
        dtype = tensor.dtype if self.exact else self.rng.choice(FLOATS)
        parts = dict(self.rng.sample([(key, tensor), (f"{new}x", self.stored(f"{new}x", shape, dtype))], 2))
        sizes = [part.shape[axis] for part in parts.values()]
        self.rule(list(parts), new, {"concatenate": {"axis": axis, "sizes": sizes}})
        joined = torch.cat(list(parts.values()), axis)
        return {new: joined if dtype == tensor.dtype else widened(torch.cat([*map(widened, parts.values())], axis))}

    def stack(self, key, tensor, new):
        count = self.rng.choice([1, 2, 3, 12])
        parts = [self.stored(f"{new}.e.{number}", tensor.shape, tensor.dtype) for number in reversed(range(1, count))]
        self.rule(key, f"{new}.e.0")
        self.rule(f"{new}.e.{{e}}", new, {"stack": "e"})
        return {new: torch.stack([tensor, *reversed(parts)])}

    def unstack(self, key, tensor, new):
        if not tensor.ndim or not len(tensor):
            return {key: tensor}
        self.rule(key, f"{new}.{{i}}", {"unstack": "i"})
        return {f"{new}.{number}": part for number, part in enumerate(tensor)}

    def reshape(self, key, tensor, new):
        shape, rest = [], tensor.numel()
        for _ in range(self.rng.randint(0, 3) if rest else 0):
            shape.append(self.rng.choice([size for size in range(1, 13) if rest % size == 0]))
            rest //= shape[-1]
        shape.insert(self.rng.randint(0, len(shape)), -1 if rest else 0)
        self.rule(key, new, {"reshape": {"from": list(tensor.shape), "to": shape}})
        return {new: tensor.reshape(shape)}

    def permute(self, key, tensor, new):
        axes = self.rng.sample(range(tensor.ndim), tensor.ndim)
        self.rule(key, new, {"permute": axes})
        return {new: tensor.permute(axes)}

    def cast(self, key, tensor, new):
        dtype = self.rng.choice(FLOATS[2:] if self.exact else FLOATS)
        self.rule(key, new, {"cast": {"from": dtype_name(tensor.dtype), "to": dtype_name(dtype)}})
        return {new: converted(tensor, dtype)}

    def add(self, key, tensor, new):
        value = 1 if self.exact else self.rng.uniform(-3, 3)
        self.rule(key, new, {"add": value})
        return {new: widened(tensor) + value}

    def scale(self, key, tensor, new):
        value = -2 if self.exact else self.rng.uniform(-3, 3)
        self.rule(key, new, {"scale": value})
        return {new: widened(tensor) * value}


def widened(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def converted(tensor, dtype):
    return (tensor.float() if dtype.itemsize == 2 else tensor).to(dtype)


def written(rules, model):
    tensors = [
        SimpleNamespace(name=key, dtype=DType(dtype_name(each.dtype)), size_bytes=each.nbytes, weight=shaped)
        for key, each in model.items()
        for shaped in [SimpleNamespace(shape=tuple(each.shape))]
    ]

    def filler_of(key):
        data, dtype = content(model[key]), dtype_name(model[key].dtype)
        return stored_filler(lambda start, stop: data[start:stop], 0, dtype, dtype)

    return {
        each.name: made(each.filler(filler_of), Box.of(each.shape), each.dtype.value, 200)
        for each in saved_tensors(rules_of(rules), tensors)
    }


def check_boxes(seed):
    chain = Chain(seed)
    mapped, rng = Mapped(chain.rules, chain.checkpoint), chain.rng
    assert mapped.tensors.keys() == chain.model.keys(), seed
    for key, expected in chain.model.items():
        assert_same(mapped.read(key), expected)
        slices, dtype = random_slices(rng, expected.shape), rng.choice(FLOATS)
        options = {"batch_bytes": rng.choice([56, 200, 1000]), "threads": rng.choice([1, 1, 3])}
        assert_same(mapped.read(key, slices, dtype_name(dtype), **options), converted(expected[slices], dtype))


def test_any_box_of_a_random_chain_is_what_torch_gives():
    for seed in range(150):
        check_boxes(seed)


def test_tiles_and_bands_change_nothing(monkeypatch):
    for name, size in {"_TILE_ELEMENTS": 5, "_LOCAL_ELEMENTS": 1, "_BAND_ELEMENTS": 23}.items():
        monkeypatch.setattr(derived, name, size)
    for seed in range(1000, 1080):
        check_boxes(seed)


def test_what_was_read_is_written_back():
    for seed in range(120):
        chain = Chain(seed, exact=True)
        again = written(chain.rules, chain.model)
        assert again.keys() == chain.checkpoint.keys(), seed
        does_arithmetic = any(step.keys() & {"add", "scale"} for rule in chain.rules for step in rule["steps"])
        for key, tensor in chain.checkpoint.items():
            assert_same(again[key].to(tensor.dtype) if does_arithmetic else again[key], tensor)


def test_a_box_asks_for_exactly_its_own_elements():
    for seed in range(100):
        chain = Chain(seed)
        for expression in Mapped(chain.rules, chain.checkpoint).tensors.values():
            box, asked = Box.of(expression.shape, random_slices(chain.rng, expression.shape)), []

            def leaf(stored, dtype, asked=asked):
                def fill(runs, out):
                    offsets = stored.offset_bytes + runs.indices() * ELEMENT_BYTES[stored.dtype]
                    asked.extend((stored.file, offset) for offset in offsets.tolist())
                    out[:] = 0

                return fill

            made(derived.expression_filler(expression, "float32", leaf, box), box, "float32", 200)
            assert len(asked) == len(set(asked)) == math.prod(box.shape), seed


def test_experts_are_stacked_in_the_order_of_their_numbers_and_then_fused():
    tensors = {f"{n}.e.{e}.{w}": torch.randn(3, 2) for n in "ab" for e in sorted(map(str, range(12))) for w in "gu"}
    rules = "[{from: ['*.e.{e}.g', '*.e.{e}.u'], to: '*.fused', steps: [{stack: e}, {concatenate: 1}]}]"
    mapped = Mapped(rules, tensors)
    model = {key: mapped.read(key) for key in mapped.tensors}
    for n in "ab":
        halves = [torch.stack([tensors[f"{n}.e.{e}.{w}"] for e in range(12)]) for w in "gu"]
        assert_same(model[f"{n}.fused"], torch.cat(halves, 1))
    assert {key: content(each) for key, each in written(rules, model).items()} == {
        key: content(each) for key, each in tensors.items()
    }


def test_a_reshape_after_another_is_written_without_saying_from_what():
    rules = """[{from: q, to: r, steps: [
        {reshape: {from: [12, -1], to: [2, 3, 2, -1]}}, {permute: [0, 2, 1, 3]}, {reshape: [12, -1]}]}]"""
    q = torch.randn(12, 5)
    assert_same(r := Mapped(rules, {"q": q}).read("r"), q.view(2, 3, 2, 5).transpose(1, 2).reshape(12, 5))
    assert_same(written(rules, {"r": r})["q"], q)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64])
def test_integers_are_moved_and_cast(dtype):
    tensor = torch.arange(24).reshape(4, 6).to(dtype)
    assert_same(Mapped("[{from: a, steps: [{permute: [1, 0]}]}]", {"a": tensor}).read("a"), tensor.T)
    assert_same(Mapped("[{from: a, steps: [{cast: bfloat16}]}]", {"a": tensor}).read("a"), tensor.bfloat16())
