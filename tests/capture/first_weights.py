"""Judges a capture's first weights by those that the module's own code gives it."""

import math

import torch

import modelkiln
from modelkiln_service.catalog.initialisers import Computed
from tests.backends.support import weights
from tests.support import analysed, module_of


def captured(source, inputs=None, **options):
    """The Analysis of a capture, which must be valid."""
    analysis = analysed(modelkiln.capture(source, inputs, **options).content)
    assert analysis.valid, [each.message for each in analysis.diagnostics]
    return analysis


def computed_on_the_server(plan):
    return {tensor.name for tensor in plan.tensors if isinstance(tensor.weight.initialiser, Computed)}


def assert_same_start(plan, build, folder):
    """Keys, ties, frozen parameters and fixed elements are the module's, and the others have its distributions."""
    first, second = (_seeded(build, seed) for seed in (0, 1))
    theirs, again, ours = first.state_dict(keep_vars=True), second.state_dict(), weights(plan, folder)
    generated = module_of(plan)
    state = generated.state_dict(keep_vars=True)
    assert state.keys() == theirs.keys()
    assert _ties(state) == _ties(theirs)
    assert {key: each.requires_grad for key, each in state.items()} == {k: t.requires_grad for k, t in theirs.items()}
    for key, made in ours.items():
        own, made = theirs[key].detach(), made.to(theirs[key].dtype)
        assert made.shape == own.shape, key
        is_fixed = own == again[key]
        if is_fixed.all() or (own.dtype.itemsize > 2 and own.is_floating_point()):
            torch.testing.assert_close(made[is_fixed], own[is_fixed], rtol=1e-6, atol=1e-7, msg=key)
        else:
            is_fixed = torch.zeros_like(is_fixed)
        _assert_same_distribution(made[~is_fixed].double(), own[~is_fixed].double(), key)
    for key, made in generated.named_buffers():
        if key not in state:
            path, _, name = key.rpartition(".")
            own = getattr(first.get_submodule(path), name)
            torch.testing.assert_close(
                made, torch.view_as_real(own) if own.is_complex() else own, rtol=1e-6, atol=1e-7, msg=key
            )


def _seeded(build, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def _ties(state):
    keys = {}
    for key, tensor in state.items():
        keys.setdefault(id(tensor), set()).add(key)
    return set(map(frozenset, keys.values()))


def _assert_same_distribution(ours, theirs, key):
    """Kolmogorov and Smirnov's test, at a level of about one in a million."""
    if count := len(ours):
        both, ours, theirs = torch.cat([ours, theirs]), ours.sort().values, theirs.sort().values
        gaps = torch.searchsorted(ours, both, right=True) - torch.searchsorted(theirs, both, right=True)
        assert gaps.abs().max() / count < 2.7 * math.sqrt(2 / count), key
