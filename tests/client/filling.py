"""A build whose stored tensors are at hand, and one rank of a job that has no others."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from modelkiln import LoadError, Manifest
from tests.client.helpers import LLAMA, TINY_LLAMA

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
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
