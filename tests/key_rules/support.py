import math

import numpy as np
import pytest
import torch
import yaml

from modelkiln.weights.batches import Part, batch_content, batches, in_order
from modelkiln.weights.boxes import Box
from modelkiln.weights.expressions import Expression, SourceFile, Stored
from modelkiln.weights.recipe import RecipeTensor, read_recipe, recipe_source, write_recipe
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.spec.key_rules import read_key_rules
from modelkiln_service.weights.key_rules import apply_key_rules


class Everywhere:
    def __contains__(self, key):
        return True


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def content(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def rules_of(rules):
    return read_key_rules(yaml.safe_load(rules) if isinstance(rules, str) else rules)


def header(dtype, *shape, name="file"):
    """A stored tensor with no values."""
    return Expression(dtype, shape, Stored(SourceFile(name, "", math.prod(shape)), 0, dtype))


def made(filler, box, dtype, batch_bytes=1 << 20, threads=1):
    pieces = batches([Part(box, dtype, filler)], batch_bytes)
    data = b"".join(in_order(batch_content, pieces, threads) if threads > 1 else map(batch_content, pieces))
    flat = torch.from_numpy(np.frombuffer(data, np.uint8).copy()) if data else torch.empty(0, dtype=torch.uint8)
    return flat.view(getattr(torch, dtype)).reshape(box.shape)


class Mapped:
    """Tensors read through key rules and a recipe file, as a rank reads them. Each has a file to itself."""

    def __init__(self, rules, tensors, places=None):
        self.files = {key: bytes(3) + content(tensor) for key, tensor in tensors.items()}
        table = {
            key: Expression(dtype, tuple(tensor.shape), Stored(SourceFile(key, "", len(self.files[key])), 3, dtype))
            for key, tensor in tensors.items()
            for dtype in [dtype_name(tensor.dtype)]
        }
        self.tensors = apply_key_rules(rules_of(rules), table, Everywhere() if places is None else places).tensors

    def read(self, key, slices=(), dtype=None, **options):
        expression = self.tensors[key]
        written = RecipeTensor(key, (), dtype or expression.dtype, expression.shape, recipe_source(expression))
        tensor, box = read_recipe(write_recipe([written], 0))[key], Box.of(expression.shape, slices)
        return made(tensor.filler(self.reader, box), box, tensor.dtype, **options)

    def reader(self, file):
        return lambda start, stop: memoryview(self.files[file.name])[start:stop]


def random_slices(rng, shape):
    def one(size):
        start = rng.randrange(size) if size else 0
        return slice(start, rng.randint(min(start + 1, size), size), rng.choice([1, 1, 1, 2, 3]))

    return tuple(one(size) if rng.random() < 0.6 else slice(None) for size in shape)


def assert_same(actual, expected):
    """Bit for bit, but for the sign and payload of a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert content(actual[~actual.isnan()]) == content(expected[~expected.isnan()])


def errors(function, *arguments):
    with pytest.raises(DiagnosticError) as raised:
        function(*arguments)
    return [each.message + (f" | {each.hint}" if each.hint else "") for each in raised.value.diagnostics]
