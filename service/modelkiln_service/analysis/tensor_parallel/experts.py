"""Placement rules within a block whose stacks of experts are split.

There `dispatch` gives only the rows of this rank's experts, and `combine` sums over the ranks. Both sum the gradients
of their whole arguments.
"""

from collections.abc import Hashable

from modelkiln_service.analysis.tensor_parallel.placement import Call, Content, Shard, Value, wrong

EXPERTS = "experts"

_HINT = "give `experts` to every stack of this block, and keep its dispatch, grouped_mm and combine in it"


def dispatch(call: Call, routing: Hashable) -> list[Shard | None]:
    for value in call.tensors():
        _require(value, None)
    call.counts.append((call.arguments["n"], EXPERTS))
    return [Shard(0, 1, content, routing) for content in (Content.ROWS, Content.OFFS, Content.SLOTS)]


def grouped_mm(call: Call) -> Shard:
    rows, matrices, offs, *bias = call.tensors()
    result = _rows(rows, offs, Content.OFFS)
    for stack in (matrices, *bias):
        _require(stack, Shard(0, content=Content.STACK))
    return result


def combine(call: Call) -> None:
    rows, slots, weights = call.tensors()
    _rows(rows, slots, Content.SLOTS)
    _require(weights, None)


def _rows(rows: Value, index: Value, content: Content) -> Shard:
    """The placement of rows, which must come from the `dispatch` that their offs or slots do."""
    routing = index.shard.routing if index.shard else None
    _require(index, Shard(0, 1, content, routing))
    _require(rows, expected := Shard(0, 1, Content.ROWS, routing))
    return expected


def _require(value: Value, shard: Shard | None) -> None:
    if value.shard != shard:
        actual = "from another dispatch" if str(value.shard) == str(shard) else value.shard or "whole"
        raise wrong(f"needs {value.name} to be {shard or 'whole'}, and it is {actual}", _HINT)
