"""A build whose stored tensors are at hand, and one rank of a job that has no others."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from modelkiln import LoadError, Manifest, torch_compat
from tests.client.helpers import LLAMA, TINY_LLAMA, chain

TOKENS = torch.arange(12).reshape(2, 6)


class Build(NamedTuple):
    manifest: Manifest
    stored: dict
    """As safetensors itself reads them, under every key."""
    source: object
    """The path of model.py."""

    def assert_fills(self, module, prefix=""):
        wanted = {key.removeprefix(prefix): value for key, value in self.stored.items() if key.startswith(prefix)}
        torch.testing.assert_close(module.state_dict(), wanted, rtol=0, atol=0)


def saved_build(kiln, folder, spec=LLAMA, **options):
    options = options or {"overrides": TINY_LLAMA | {"depth": 4}}
    manifest = kiln.compile(spec, ["python", "safetensors"], output=folder, **options).manifest
    stored = load_file(folder / "model.safetensors")
    stored |= {alias: stored[tensor.name] for tensor in manifest.tensors for alias in tensor.aliases}
    return Build(manifest, stored, folder / "model.py")


def holding(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor))
    return module


def assert_same_bytes(actual, expected):
    """Unlike equality, this tells 0.0 from -0.0, and takes a NaN for itself."""
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        assert (tensor.shape, tensor.dtype) == (expected[key].shape, expected[key].dtype), key
        ours, theirs = (
            each.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            for each in (tensor, expected[key])
        )
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), key


def random_tables(dice):
    """A spec with every kind of initialiser on tensors of many ranks, a padding row and an integer scalar."""
    inits = [
        *("uniform", "normal", "truncated_normal", "ones", -0.0, 0.0, 0.1),
        {"name": "uniform", "a": -3, "b": 0.25},
        {"name": "normal", "mean": 2, "std": 3e4},
        {"name": "normal", "std": 1e-7},
        {"name": "truncated_normal", "mean": -1, "a": 4, "b": 9},
    ]
    shapes = [[dice.choice([1, 2, 3, 4, 7, 8, 13]) for _ in range(dice.randint(1, 5))] for _ in inits]
    tables = [*zip(shapes, inits, strict=True), ([601, 503], "normal"), ([2, 3, 60_001], "uniform")]
    nodes = [{"id": f"t{n}", "type": "Parameter", "params": {"shape": s}, "init": i} for n, (s, i) in enumerate(tables)]
    sizes = {"num_embeddings": 9, "embedding_dim": 7, "padding_idx": dice.randrange(-9, 9)}
    nodes += [
        {"id": "embed", "type": "Embedding", "inputs": "x", "params": sizes},
        {"id": "norm", "type": "BatchNorm1d"},
    ]
    return chain(*nodes, outputs={node["id"]: node["id"] for node in nodes}) | {
        "inputs": {"x": {"shape": ["B"], "dtype": "int64"}}
    }


def random_box(dice, shape):
    def part(size):
        start = dice.randrange(size)
        stop = dice.randint(start + (dice.random() > 0.05), size)
        return dice.choice([slice(None), slice(start, stop), slice(start, stop, dice.choice([2, 3, 4, 1000]))])

    return tuple(map(part, shape[: dice.randint(max(len(shape) - 1, 0), len(shape))]))


def refusal(kiln, model, manifest):
    """The reasons why `fill` refuses a module, which it must leave as it was."""
    before = [(tensor, tensor.is_meta or tensor.detach().clone()) for tensor in model.parameters()]
    with pytest.raises(LoadError) as raised:
        kiln.fill(model, manifest)
    for (old, values), new in zip(before, model.parameters(), strict=True):
        assert old is new
        assert new.is_meta if values is True else _bits(new) == _bits(values)
    heading, *reasons = str(raised.value).splitlines()
    assert heading == "the module does not fit the manifest"
    return [reason.strip() for reason in reasons]


def _bits(tensor):
    return getattr(tensor, "to_local", tensor.detach)().detach().numpy().tobytes()


@contextlib.contextmanager
def as_rank(rank, world_size):
    """torch's fake process group, whose collectives do nothing."""
    store = torch_compat.FakeStore()  # Its module registers the backend.
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=store)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
