"""TensorType: a tensor's static shape and dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from modelkiln_service.shapes.dtypes import DType, promote
from modelkiln_service.shapes.sizes import Size, product

Shape: TypeAlias = tuple[Size, ...]


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType
    optional: bool = False
    """Whether it may be None at run time."""
    indexes: Shape = ()
    """For a pool's indices, the spatial sizes that they point into."""
    counts_to: Size | None = None
    """For positions that come from `arange`, the number of rows that a table needs to have them all."""
    pinned: bool = False
    """Whether it has the model's dtype only by chance, as `float(x)` may, and keeps it when the module is cast."""
    top_k: int = 0
    """For the offsets that `dispatch` gives, the number of experts that each token goes to."""

    def follows(self, model_dtype: DType) -> bool:
        """Whether it has the model's dtype, whatever the module is cast to."""
        return self.dtype is model_dtype and not self.pinned

    def pinned_unless(self, follows: bool, model_dtype: DType) -> TensorType:
        pinned = self.dtype is model_dtype and not follows
        return self if pinned == self.pinned else self._replace(pinned=pinned)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        tensor = TensorType(tuple(shape), self.dtype)
        return tensor._replace(pinned=True) if self.pinned else tensor

    def map_sizes(self, change: Callable[[Size], Size]) -> TensorType:
        return self._replace(shape=tuple(map(change, self.shape)))

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(self.shape, dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}{' or None' if self.optional else ''}"


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def result_dtype(tensors: Iterable[TensorType], scalars: Iterable[DType] = ()) -> DType:
    """As `torch.result_type`: a scalar or a tensor without axes counts only if it is of a higher category."""
    tensors = list(tensors)
    ranks = [[t.dtype for t in tensors if t.shape], [t.dtype for t in tensors if not t.shape], list(scalars)]
    return max((promote(*dtypes) for dtypes in ranks if dtypes), key=lambda dtype: dtype.category)
