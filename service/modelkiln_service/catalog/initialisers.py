"""Weights, and the distributions of their initial values. Every named scheme reduces to one of these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from modelkiln.weights.initialisers import Constant as Constant
from modelkiln.weights.initialisers import Distribution
from modelkiln.weights.initialisers import Normal as Normal
from modelkiln.weights.initialisers import TruncatedNormal as TruncatedNormal
from modelkiln.weights.initialisers import Uniform as Uniform
from modelkiln_service.shapes import DType


@dataclass(frozen=True, slots=True)
class Constructed:
    """The values are whatever a plugin's own constructor gives: see `Component.constructed_tensors`."""


Initialiser: TypeAlias = Distribution | Constructed

ZEROS = Constant(0.0)
ONES = Constant(1.0)


@dataclass(slots=True, unsafe_hash=True)
class Weight:
    """An entry of a module's state dict. It is never changed, but frozen classes are slow to make."""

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
    # The plan digest hashes the repr. It covers this already, through the plugin's version and params.
    frozen: bool = field(default=False, repr=False)
    """A parameter that a plugin makes with `requires_grad=False`."""
