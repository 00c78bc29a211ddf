"""Active parameters: those that one token is computed with, where experts are sparse."""

import math
from collections.abc import Mapping
from fractions import Fraction

from modelkiln_service.plan.dataflow import propagate
from modelkiln_service.plan.model import (
    ANCHOR,
    Layer,
    Placed,
    Plan,
    Ref,
    join,
    refs_in,
)

_WHOLE = Fraction(1)

Sources = frozenset[str]
"""For a value that is computed from Parameter and Buffer nodes alone, their keys."""


def active_parameter_count(plan: Plan) -> int:
    """All parameters, less the experts that a token skips. A tensor that is also read in another way counts whole."""
    if not plan.root.totals.has_experts:
        return plan.parameter_count
    usage = _Usage(plan)
    for sources in propagate(plan.root, {}, usage.trace).values():
        usage.use(sources, _WHOLE)
    parameters = (tensor for tensor in plan.tensors if tensor.weight.trainable)
    return sum(math.ceil(math.prod(each.weight.shape) * usage.shares.get(each.name, 1)) for each in parameters)


class _Usage:
    def __init__(self, plan: Plan) -> None:
        self.aliases = plan.aliases
        self.shares: dict[str, Fraction] = {}
        """By key, the most of a tensor that one token uses."""

    def use(self, sources: Sources, share: Fraction) -> None:
        self.shares |= {key: max(share, self.shares.get(key, share)) for key in sources}

    def trace(self, placed: Placed, values: Mapping[Ref, Sources]) -> dict[str, Sources]:
        _, key, operation, step = placed
        read = [
            (port, values.get(ref)) for port, each in step.inputs.items() if port != ANCHOR for ref in refs_in(each)
        ]
        own, routed = [], {}
        if isinstance(operation, Layer):
            own = [join(key, weight.name) for weight in operation.weights]
        else:
            routed = {str(port): share for port, share in operation.formula.routed.items()}
        owners = frozenset(self.aliases.get(each, each) for each in own)
        if all(sources is not None for _, sources in read):
            return dict.fromkeys(operation.outputs, owners.union(*(sources or () for _, sources in read)))
        self.use(owners, _WHOLE)
        for port, sources in read:
            self.use(sources or frozenset(), routed.get(port, _WHOLE))
        return {}
