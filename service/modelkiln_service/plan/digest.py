"""The Plan's digest: a hash of what a model computes, whatever its notation and grouping."""

import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache

from modelkiln.digests import digest_of
from modelkiln_service.plan.effects import may_draw, updated_weights, updates_operands
from modelkiln_service.plan.flatten import FlatNode, flat_graph
from modelkiln_service.plan.model import Expression, Layer, Plan, Tensor, join

_SQUEEZE = re.compile(r"\bsqueeze\(")
_SPLIT = re.compile(r", split=\d+(?=\))")
"""Of `unflatten`. Like the rest of a tensor-parallel plan, it changes nothing that one process computes."""


@lru_cache(maxsize=2)
def plan_digest(plan: Plan) -> str:
    """Equal for specs that differ only in notation, grouping, or the names of blocks and of nodes without weights.

    It covers the tensors, and all that the outputs are computed from, with the order of the effects among that. Nodes
    that no output reads count only by their tensors, since whether they run depends on the grouping.
    """
    nodes, results = flat_graph(plan)
    uses = _live_nodes(set(results.values()), nodes)
    digests = {name: _digest(name) for name in plan.root.inputs}
    for use, turn in zip(uses, _effect_order(uses, plan), strict=True):
        sources = {port: digests[ref] for port, ref in use.inputs.items()}
        if isinstance(use.operation, Expression):
            text = _SPLIT.sub("", use.node.expr or "")
            terms: list[object] = [text, list(sources.values()), *_squeezed(use.operation, plan)]
        else:
            terms = [use.node.type, use.node.params, sources, use.key if use.operation.weights else None]
        digest = _digest(terms if turn is None else [*terms, turn])
        is_whole = isinstance(use.operation, Expression) and not use.operation.has_pieces
        digests |= {ref: digest if is_whole else f"{digest}.{port}" for port, ref in use.results.items()}
    return _digest(
        [
            plan.dtype,
            [(name, str(tensor)) for name, tensor in plan.root.inputs.items()],
            [(name, digests[ref]) for name, ref in results.items()],
            [(t.name, t.dtype, t.aliases, repr(t.weight), *_settings(t)) for t in plan.all_tensors],
            plan.plugins,
            *_shared_plugins(uses),
            *sorted(map(str, plan.requirements)),
        ]
    )


def _settings(tensor: Tensor) -> list[str]:
    """What a weight's repr leaves out. It is empty at the defaults, so that stored manifests keep their digests."""
    weight, layer = tensor.weight, tensor.owner.operation
    if isinstance(layer, Layer) and weight.name in layer.trainable:
        return ["frozen" if weight.frozen else "thawed"]
    return [] if weight.persistent else ["unstored"]


def _live_nodes(refs: set[str], uses: Sequence[FlatNode]) -> list[FlatNode]:
    live = []
    for use in reversed(uses):
        if not refs.isdisjoint(use.results.values()):
            live.append(use)
            refs.update(use.inputs.values())
    return live[::-1]


def _effect_order(uses: Sequence[FlatNode], plan: Plan) -> list[int | None]:
    """For a node with a side effect, its position among those. It is None where the edges already fix that."""
    turns: list[int | None] = []
    count, effects_before = 0, dict.fromkeys(plan.root.inputs, 0)
    for use, has_effect in zip(uses, _effects(uses, plan), strict=True):
        before = max((effects_before[ref] for ref in use.inputs.values()), default=0)
        turns.append(count if has_effect and before < count else None)
        count += has_effect
        effects_before |= dict.fromkeys(use.results.values(), count if has_effect else before)
    return turns


def _effects(uses: Sequence[FlatNode], plan: Plan) -> list[bool]:
    """Whether each node draws random numbers, or holds a shared tensor that a call changes."""
    draws = cache(may_draw)
    joined = uses if plan.aliases or plan.later_calls else ()
    layers = [(use.key, use.operation) for use in joined if isinstance(use.operation, Layer)]

    def stored(key: str, name: str) -> str:
        return plan.aliases.get(join(key, name), join(key, name))

    updated = {stored(key, name) for key, layer in layers for name in updated_weights(layer)}
    again = set(plan.later_calls.values())
    called_again = (stored(key, weight.name) for key, layer in layers if key in again for weight in layer.weights)
    contested = updated.intersection([*plan.aliases.values(), *called_again])
    holders = {key: layer for key, layer in layers if any(stored(key, w.name) in contested for w in layer.weights)}
    # A Parameter node outputs the tensor itself, so any later node may see it change.
    is_exposed = any(not layer.inputs for layer in holders.values())
    formulas = {use.operation for use in uses if isinstance(use.operation, Expression)}
    is_exposed = is_exposed or any(map(updates_operands, formulas))
    return [is_exposed or use.key in holders or draws(use.operation) for use in uses]


def _squeezed(expression: Expression, plan: Plan) -> list[list[str]]:
    """Which axes `squeeze` drops is not in the text, and depends on the sizes that any node, read or not, has fixed."""
    if not (plan.constraints.definitions and _SQUEEZE.search(expression.formula.text)):
        return []
    return [[str(plan.constraints.simplify(size)) for size in each.shape] for each in expression.outputs.values()]


def _shared_plugins(uses: Sequence[FlatNode]) -> list[list[int]]:
    """The uses of each plugin that is one module, whose state need not be in any tensor."""
    plugins = [use for use in uses if isinstance(use.operation, Layer) and use.operation.component.plugin()]
    groups: dict[str, list[int]] = {}
    for index, use in enumerate(plugins):
        groups.setdefault(use.node.share or use.key, []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _digest(data: object) -> str:
    return digest_of(json.dumps(data, sort_keys=True).encode())
