"""What a run did to the module's own state, which a spec would not do."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import nn

from modelkiln.capturing.module_state import parts_of
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.steps import ModuleCall, Obstacle, Place, Step, Value, all_steps, values_in
from modelkiln.capturing.wrappers import innermost

_TORCHS_OWN = frozenset(vars(nn.Module()))


def changes_in_place(tree: ModuleTree, root: ModuleCall, overwritten: list[tuple[Value, Step]]) -> Iterator[Obstacle]:
    """The one that a formula can make is a batch norm's count of its batches, which this adds to that step."""
    steps = list(all_steps(root)) if overwritten else []
    positions = {step: index for index, step in enumerate(steps)}
    for held, step in overwritten:
        following = (steps[index] for index in range(positions[step], len(steps)))
        norm = next((each for each in following if each.name == "F.batch_norm"), None)
        if norm and (step.name, step.args[1:], held.shape, held.dtype) == ("+", [1], (), torch.int64):
            norm.kwargs["num_batches_tracked"] = held
        else:
            assert held.held is not None
            key = next(iter(tree.held(held.held).keys), "a tensor that outlives the call")
            yield Obstacle(step.place, f"changes {key} in place as it runs", tree.owner(key))


def statistics_read_early(tree: ModuleTree, root: ModuleCall) -> Iterator[Obstacle]:
    """A formula may be worked out later than its line was, and would then see a batch norm's new statistics."""
    readers: dict[int, Step] = {}
    for step in all_steps(root):
        held = [id(value.held) for value in step.operands() if value.held is not None]
        if step.name != "F.batch_norm":
            readers |= dict.fromkeys(held if step.name != "Tensor.type_as" else (), step)
        elif step.kwargs.get("training"):
            for value in values_in(step.args[1:3]):
                if value.held is not None and (reader := readers.get(id(value.held))):
                    key = next(iter(tree.held(value.held).keys), "a tensor")
                    yield Obstacle(reader.place, f"reads {key} before a batch norm updates it", tree.owner(key))


class StateBefore:
    """Each module's attributes and tensors, to compare with after the run."""

    def __init__(self, tree: ModuleTree) -> None:
        self._tree = tree
        self._attributes = {module: dict(vars(module)) for module in tree.paths}
        self._tensors = {module: _own_tensors(module) for module in tree.paths}

    def is_reconfigured(self, module: nn.Module) -> bool:
        now = vars(module)
        return any(
            now.get(name) is not value
            for name, value in self._attributes[module].items()
            if name != "training" and not name.startswith("_")
        )

    def replaced_tensors(self) -> Iterator[Obstacle]:
        for module, before in self._tensors.items():
            now = _own_tensors(module)
            for name, tensor in before.items():
                if now.get(name) is not tensor and self._tree.held(tensor).persistent:
                    yield Obstacle(definition_of(module), f"replaces its {name} as it runs", module)

    def advanced_counters(self) -> Iterator[Obstacle]:
        for module, name, old, new in self._changes():
            if type(old) in (int, float) and type(new) in (int, float) and new != old:
                yield _changed(module, name)

    def kept_values(self, carried: Callable[[object, object], Value | None]) -> dict[Value, Obstacle]:
        """The values that the run left on the module, each with the obstacle to report if a later call reads it."""
        return {
            value: _changed(module, name)
            for module, name, old, new in self._changes()
            for part in parts_of(new)
            if (value := carried(old, part))
        }

    def _changes(self) -> Iterator[tuple[nn.Module, str, object, object]]:
        """Attributes that are new or replaced, and those that may have changed in place."""
        for module, attributes in self._attributes.items():
            before = attributes | self._tensors[module]
            for name, new in (vars(module) | dict(module.named_buffers(recurse=False))).items():
                if name not in _TORCHS_OWN and (new is not before.get(name) or isinstance(new, list | deque | dict)):
                    yield module, name, before.get(name), new


def _changed(module: nn.Module, name: str) -> Obstacle:
    message = f"changes its attribute {name} as it runs, and the spec does at every call what it did at this one"
    return Obstacle(definition_of(module), message, module)


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def definition_of(module: nn.Module) -> Place:
    code = getattr(inspect.unwrap(type(innermost(module)).forward), "__code__", None)
    return Place(code.co_filename, code.co_firstlineno) if code else Place()
