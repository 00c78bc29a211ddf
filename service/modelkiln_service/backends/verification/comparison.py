"""The comparison of a file's results on a sample with the eager model's, for every compiled format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from modelkiln_service.backends.verification.samples import Forward, Sample

Tolerance: TypeAlias = Callable[[torch.dtype, float], float]
"""The absolute error allowed in an output, from its dtype and its largest finite value."""


class Comparison(NamedTuple):
    sample: Sample
    error: Exception | None = None
    """What the file raised."""
    has_right_types: bool = False
    """Whether it gave outputs of the expected shapes and dtypes."""
    differing: frozenset[int] = frozenset()
    """The positions of the outputs that differ."""
    differing_where_finite: frozenset[int] = frozenset()
    """Likewise, but ignoring the elements at which the model gives a NaN or an infinity."""

    @property
    def is_right(self) -> bool:
        return self.has_right_types and not self.differing


class Reference(NamedTuple):
    """The eager model's results on a sample."""

    sample: Sample
    model: nn.Module
    results: Sequence[Tensor]
    tolerance: Tolerance

    def compare(self, forward: Forward, seed: int = 0) -> Comparison:
        try:
            actual = self.sample.run(forward, self.model, seed)
        except Exception as error:
            return Comparison(self.sample, error)
        pairs = enumerate(zip(actual, self.results, strict=False))
        wrong = {at: self._mismatches(got, wanted) for at, (got, wanted) in pairs if wanted is not None}
        return Comparison(
            self.sample,
            has_right_types=list(map(_type_of, actual)) == list(map(_type_of, self.results)),
            differing=frozenset(at for at in wrong if wrong[at].any()),
            differing_where_finite=frozenset(at for at in wrong if (wrong[at] & self.results[at].isfinite()).any()),
        )

    def _mismatches(self, actual: Tensor, wanted: Tensor) -> Tensor:
        """Which elements differ: all, if the shape or dtype does."""
        if _type_of(actual) != _type_of(wanted):
            return torch.ones_like(wanted, dtype=torch.bool)
        if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
            return actual != wanted
        largest = wanted.abs().nan_to_num(0, 0, 0).max().item()
        return ~torch.isclose(actual, wanted, 0, self.tolerance(wanted.dtype, largest), equal_nan=True)


def references(samples: Iterable[Sample], model: nn.Module, tolerance: Tolerance) -> Iterator[Reference]:
    """Skips the samples that the model itself refuses, as batch norm does a batch of one while training."""
    for sample in samples:
        try:
            results = sample.run(model, model)
        except Exception:
            continue
        yield Reference(sample, model, results, tolerance)


def _type_of(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)
