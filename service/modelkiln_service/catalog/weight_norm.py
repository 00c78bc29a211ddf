"""Weight norm, an option of dense and convolution layers, with the keys of torch's own parametrization.

torch's cannot be scripted or pickled, so model.py has a small subclass of each layer that uses it.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, by_fan_in
from modelkiln_service.catalog.initialisers import Constant, Weight
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType
from modelkiln_service.shapes.rules.normalisation import norm_shape

_SUBCLASS = '''
    class _WeightNorm{layer}(nn.{layer}):
        """Its weight is `g * v / norm(v)`. As in torch's weight_norm, g is original0 and v is original1."""

        norm_axes: list[int]  # With annotations of its own, TorchScript no longer takes the bias to be optional.

        def __init__(self, weight_norm_dim: int | None = 0, **arguments: object) -> None:
            super().__init__(**arguments)
            v = self.weight
            del self.weight
            self.norm_axes = [axis for axis in range(v.dim()) if axis != weight_norm_dim]
            shape = [1 if axis in self.norm_axes else size for axis, size in enumerate(v.shape)]
            # g starts at the root mean square of the norms that v is drawn with.
            g = v.new_full([] if weight_norm_dim is None else shape, math.sqrt(v.size(0) / math.prod(shape) / 3))
            self.parametrizations = nn.Module()
            self.parametrizations.weight = nn.Module()
            self.parametrizations.weight.original0 = nn.Parameter(g)
            self.parametrizations.weight.original1 = v

        @property
        def weight(self) -> torch.Tensor:
            g, v = self.parametrizations.weight.original0, self.parametrizations.weight.original1
            return v * (g / torch.linalg.vector_norm(v, dim=self.norm_axes, keepdim=True))
    '''


@cache
def _subclass(layer: str) -> Expr:
    """`layer` is the name of one of our own classes, and never a request's text."""
    return code.helper(f"_WeightNorm{layer}", _SUBCLASS.format(layer=layer))


class WeightNormable(Builtin):
    """A layer with a weight of two axes, and one more for each spatial axis."""

    if TYPE_CHECKING:  # Each layer declares these itself, so that they come after torch's params.
        weight_norm: bool
        weight_norm_dim: int | None

    def conflicts(self) -> Iterable[Problem]:
        if self.weight_norm_dim == 0:
            return ()
        rank = self.axes + 2
        if not self.weight_norm:
            return [self.refuse("weight_norm_dim", "and no weight_norm", "set weight_norm to true, or leave it out")]
        if not -rank <= (self.weight_norm_dim or 0) < rank:
            hint = f"use an axis from 0 to {rank - 1}, or null for the norm of the whole weight"
            return [self.refuse("weight_norm_dim", f"and its weight has {rank} axes", hint)]
        return ()

    def canonical(self) -> Self:
        if (dim := self.weight_norm_dim) is None or dim >= 0:
            return self
        return self.but(weight_norm_dim=None if dim == -1 else dim + self.axes + 2)

    def weight_and_bias(self, shape: tuple[int, ...], biases: int) -> Iterator[Weight]:
        """`biases` is 0 for a layer that has none."""
        initialiser = by_fan_in(math.prod(shape[1:]))
        if not self.weight_norm:
            yield Weight("weight", shape, initialiser)
        if biases:
            yield Weight("bias", (biases,), initialiser)
        if self.weight_norm:
            # torch starts g at the norm of the v that it drew. Here each tensor is made without the others.
            magnitudes = norm_shape(shape, self.weight_norm_dim)
            expected = Constant(math.sqrt(shape[0] / math.prod(magnitudes) / 3))
            yield Weight("parametrizations.weight.original0", magnitudes, expected)
            yield Weight("parametrizations.weight.original1", shape, initialiser)

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in super().keywords().items() if name != "weight_norm"}

    def constructor(self, dtype: DType) -> Expr | None:
        if self.weight_norm:
            return code.call(_subclass(self.type_name()), (), self.keywords())
        return super().constructor(dtype)
