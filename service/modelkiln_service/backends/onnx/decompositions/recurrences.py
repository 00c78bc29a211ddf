"""The chunked recurrences' helpers in ONNX, which has no triangular solve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from modelkiln_service.backends.export.decompositions import Decompositions
from modelkiln_service.formulas.functions.recurrences import LARGEST_CHUNK


def _unitriangular_inverse(upper: Tensor) -> Tensor:
    """Each round joins the inverses of neighbouring blocks on the diagonal.

    The product (I - U)(I + U^2)(I + U^4)... takes as many rounds, but its terms reach 1e17 where 64 keys are alike.
    """
    size = upper.size(-1)
    places = torch.arange(size, device=upper.device)

    def corners(block: int) -> Tensor:
        blocks = places // block
        return torch.where((blocks[:, None] % 2 == 0) & (blocks[:, None] + 1 == blocks), upper, 0)

    inverse, block = (places[:, None] == places).to(upper.dtype) - corners(1), 2
    while block < LARGEST_CHUNK and not statically_known_true(size <= block):
        inverse, block = inverse - inverse @ corners(block) @ inverse, 2 * block
    return inverse


DECOMPOSITIONS: Decompositions = {"_unitriangular_inverse": _unitriangular_inverse}
