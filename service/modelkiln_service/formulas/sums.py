"""Python's `sum` of a list of tensors. It adds them in pairs, which keeps the code shallow and the rounding small."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from modelkiln_service import code
from modelkiln_service.formulas.terms import Term, code_of, flow_of, in_pairs, source_of, type_of
from modelkiln_service.shapes import TensorType

MOST_WRITTEN_OUT = 8
"""A longer sum is one call, so that neither its text nor its code grows with the list."""

_SUM = code.helper(
    "_sum",
    """
    def _sum(terms: list[torch.Tensor]) -> torch.Tensor:
        while len(terms) > 1:
            pairs = [terms[n] + terms[n + 1] for n in range(0, len(terms) - 1, 2)]
            if len(terms) % 2 == 1:
                pairs.append(terms[-1])
            terms = pairs
        return terms[0]
    """,
)


def long_sum(tensors: Any, add: Callable[[Term, Term], Term]) -> Term:
    @cache
    def added(left: TensorType, right: TensorType) -> Any:
        return add(*(Term(side, code.name("term"), code.name("term")) for side in (left, right))).type

    written, source = code.call(_SUM, [code_of(tensors)]), code.call(code.name("sum"), [source_of(tensors)])
    return Term(in_pairs(added, type_of(tensors)), written, source, flow=flow_of(tensors))
