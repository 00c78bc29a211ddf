"""Checks of a registered layer's tensors against the shapes and dtypes that its author declared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelkiln_service.shapes import Constraints, DType, Size, TensorType, format_shape
from modelkiln_service.shapes.dtypes import DTYPE_NAMES, Category

DTYPES: Mapping[str, DType | Category] = DTYPE_NAMES | {"floating": Category.FLOATING, "integer": Category.INTEGER}


@dataclass
class ContractChecker:
    """Checks one node's contracts, which share their size names."""

    constraints: Constraints
    params: Mapping[str, Any]
    sizes: dict[str, Size] = field(default_factory=dict)

    def fits(self, contract: Mapping[str, Any], tensor: TensorType) -> bool:
        """A name that is new is bound to the tensor's size."""
        wanted = DTYPES.get(contract.get("dtype") or "", tensor.dtype)
        if wanted is not tensor.dtype and wanted is not tensor.dtype.category:
            return False
        if contract["shape"] is None:
            return True
        written = list(contract["shape"])
        if "..." in written:
            gap = written.index("...")
            written[gap : gap + 1] = ["_"] * (tensor.rank - len(written) + 1)
        return len(written) == tensor.rank and all(map(self._binds, written, tensor.shape))

    def describe(self, contract: Mapping[str, Any]) -> str:
        shape: Sequence[int | str] | None = contract["shape"]
        sizes = "" if shape is None else format_shape(self._known(size) or size for size in shape)
        return f"{contract.get('dtype') or ''}{sizes}"

    def _binds(self, written: int | str, actual: Size) -> bool:
        if (known := self._known(written)) is not None:
            return self.constraints.equal(known, actual)
        if written != "_":
            self.sizes[str(written)] = actual
        return True

    def _known(self, written: int | str) -> Size | None:
        if isinstance(written, int):
            return written
        value = self.params.get(written[1:]) if written.startswith("$") else None
        return value if isinstance(value, int) else self.sizes.get(written)
