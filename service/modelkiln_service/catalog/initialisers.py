"""Weights, and the distributions of their initial values. Every named scheme reduces to one of these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from modelkiln.weights.initialisers import Constant as Constant
from modelkiln.weights.initialisers import Distribution
from modelkiln.weights.initialisers import Eye as Eye
from modelkiln.weights.initialisers import Normal as Normal
from modelkiln.weights.initialisers import TruncatedNormal as TruncatedNormal
from modelkiln.weights.initialisers import Uniform as Uniform
from modelkiln.weights.initialisers import Values as Values
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType


@dataclass(frozen=True, slots=True)
class Constructed:
    """The values are whatever a plugin's own constructor gives: see `Component.constructed_tensors`."""


@dataclass(frozen=True, slots=True)
class Computed:
    """The values are what torch computes, in a build worker, with its generator seeded by the tensor's key."""

    text: str
    """Says what `code` computes, for the plan digest."""
    code: Expr = field(repr=False, compare=False)
    """Gives a CPU tensor that broadcasts to the weight's shape."""
    is_random: bool = field(default=False, repr=False)
    steps: tuple[tuple[str, Expr], ...] = field(default=(), repr=False, compare=False)
    """Variables that are assigned first, in order."""


Initialiser: TypeAlias = Distribution | Constructed | Computed

ZEROS = Constant(0.0)
ONES = Constant(1.0)


@dataclass(slots=True, unsafe_hash=True)
class Weight:
    """A parameter or buffer of a module. It is never changed, but frozen classes are slow to make."""

    name: str
    """Its key within the module, such as `out_proj.bias`; empty where the node is itself the tensor."""
    shape: tuple[int, ...]
    initialiser: Initialiser
    trainable: bool = True
    """True for a parameter, even a frozen one, and false for a buffer."""
    dtype: DType | None = None
    """None is the dtype that the model is compiled in."""
    zero_row: int | None = None
    """A row that starts as zeros whatever the initialiser: an embedding's padding."""
    aliases: tuple[str, ...] = ()
    """Other keys within the module that are this same tensor."""
    # The plan digest hashes the repr, which must not change. It covers these two by other means.
    frozen: bool = field(default=False, repr=False)
    """A parameter with `requires_grad=False`."""
    persistent: bool = field(default=True, repr=False)
    """False for a buffer that is in no state dict, whose values model.py computes."""
