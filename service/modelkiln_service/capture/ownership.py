"""Decides which module calls can be nodes, given that a node's tensors are read only within it, and keep their keys.

Any other is *dissolved*: its steps become its caller's, and its tensors become nodes there, such as `a/weight`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set

from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.program import Call, Operand, Operation, Tensor, ancestors, is_within

_ONLY_LISTS = ("Sequential", "ParametrizationList")


def dissolve(root: Call, paths: Set[str]) -> None:
    """Moves the items of the calls at these paths into their callers. A Sequential goes too, so that it can repeat."""
    for call in reversed(list(root.calls())):
        items: list[Operation | Call] = []
        for item in call.items:
            is_gone = isinstance(item, Call) and not item.layer and (item.path in paths or _is_only_a_list(item))
            if isinstance(item, Call) and is_gone:
                items += item.items
                item.items = []
            else:
                items.append(item)
        call.items = items
    for call in root.calls():
        for item in call.items:
            if isinstance(item, Call):
                item.caller = call
            else:
                item.call = call


def _is_only_a_list(call: Call) -> bool:
    """Or one of torch's layers that the catalog's could not stand for, which is a line or two."""
    return call.module.kind in _ONLY_LISTS or (
        call.module.layer is not None and not any(isinstance(item, Call) for item in call.items)
    )


def misplaced(root: Call, held: HeldTensors, outputs: Iterable[Tensor]) -> set[str]:
    """The paths that must be dissolved next."""
    nodes = {call.path for call in root.calls()}
    found = {path for key in _saved_keys(outputs) for path in ancestors(key) if path and path in nodes}
    for call in root.calls():
        around = {outer.path for outer in call.stack()}
        for key in _keys_used(call, held):
            found.update(path for path in ancestors(key) if path in nodes and path not in around)
        found.update(
            item.path
            for item in call.items
            if isinstance(item, Call) and held.under(item.path) and not is_within(item.path, call.path)
        )
    return found


def _keys_used(call: Call, held: HeldTensors) -> Iterator[str]:
    for item in call.items:
        if isinstance(item, Call):
            yield from [item.path] if held.under(item.path) else []
        else:
            yield from _saved_keys(item.operands.values())


def _saved_keys(operands: Iterable[Operand]) -> Iterator[str]:
    return (each.key for each in operands if isinstance(each, Tensor) and each.held and each.held.persistent)
