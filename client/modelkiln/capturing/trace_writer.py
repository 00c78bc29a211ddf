"""Writes a trace as plain data, in the format that docs/capture.md specifies. Steps that nothing needs are left out."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import torch

from modelkiln.capturing.module_tree import HeldTensor, ModuleTree
from modelkiln.capturing.steps import (
    ASSIGN,
    ASSUME,
    CHOICE,
    GETITEM,
    Choice,
    FollowsDtype,
    ModuleCall,
    Obstacle,
    Place,
    Step,
    Value,
    all_steps,
    steps_behind,
    values_in,
)
from modelkiln.capturing.torch_layers import depends_on_mode, plain_attributes
from modelkiln.report_data import Diagnostic
from modelkiln.requests import dtype_name
from modelkiln.syntax import PLUGIN_LAYER

Data = dict[str, Any]


class UnwritableError(Exception):
    """An argument is an object that no formula can hold."""


class TraceWriter:
    def __init__(self, tree: ModuleTree) -> None:
        self.tree = tree
        self.places: dict[Place, int] = {}
        self.obstacles: list[Obstacle] = []
        self.caveats: list[Obstacle] = []
        self._names: dict[Value, str] = {}
        self._tensors: dict[int, int] = {}
        self._modules = {module: index for index, module in enumerate(tree.paths)}
        self._needed: set[Step] = set()

    def modules(self) -> list[Data]:
        return [
            {
                "paths": paths,
                "kind": type(module).__name__,
                "layer": layer.name if (layer := self.tree.layers.get(module)) else None,
                "attributes": plain_attributes(module) | (layer.params if layer else {}),
            }
            for module, paths in self.tree.paths.items()
        ]

    def tensors(self, init_of: Callable[[HeldTensor, bool], Any]) -> list[Data]:
        """The tensors' records. Call it after `forward`, which may find more. `init_of` is told if a step reads one."""
        used = {id(value.held) for value in self._names}
        for key, held in self.tree.tensors.items():
            held.is_in_parts |= key in used and held.tensor.is_complex() and not held.persistent
        return [
            {
                "keys": held.keys,
                "kind": held.kind,
                "persistent": held.persistent,
                "trainable": held.tensor.requires_grad,
                "shape": list(held.tensor.shape),
                "dtype": dtype_name(held.tensor.dtype),
                "init": init_of(held, key in used),
            }
            | (_in_parts(held.tensor) if held.is_in_parts else {})
            for key, held in self.tree.tensors.items()
        ]

    def forward(self, root: ModuleCall) -> Data:
        self._tensors = {key: index for index, key in enumerate(self.tree.tensors)}
        self._names |= {value: f"t{index}" for index, value in enumerate(root.arguments.values())}
        assumptions = [step for step in all_steps(root) if step.name == ASSUME]
        read = [*values_in(root.returns), *(value for step in assumptions for value in step.operands())]
        self._needed = {*assumptions, *steps_behind(read)}
        self._need_arguments(root)
        steps = self._steps(root, is_in_layer=False)
        return {"steps": steps, "outputs": {name: self.text(each) for name, each in root.returns.items()}}

    def place(self, place: Place) -> int:
        return self.places.setdefault(place, len(self.places))

    def _need_arguments(self, call: ModuleCall) -> None:
        """A layer reads all its arguments, whatever its steps did with them at these sizes."""
        for step in call.steps:
            if isinstance(step, ModuleCall):
                if step.module in self.tree.layers and not self._needed.isdisjoint(all_steps(step)):
                    unseen = [value for value in values_in(step.arguments) if value.step not in self._needed]
                    self._needed.update(steps_behind(unseen, lambda value: value.step not in self._needed))
                self._need_arguments(step)

    def _steps(self, call: ModuleCall, is_in_layer: bool) -> list[Data]:
        written = []
        for step in call.steps:
            if isinstance(step, ModuleCall):
                written.append(self._call(step, is_in_layer))
            elif step in self._needed:
                written.append(self.step(step, call, is_in_layer))
            elif step.kwargs.get("num_batches_tracked") is not None:
                message = "gives a result that no output needs, so the spec does not update its running statistics"
                self.caveats.append(Obstacle(step.place, message, call.module))
        return written

    def _call(self, call: ModuleCall, is_in_layer: bool) -> Data:
        is_layer = call.module in self.tree.layers
        written = {
            "module": self._modules[call.module],
            "place": self.place(call.place),
            "arguments": self._texts(call.arguments, values_only=not is_layer),
            "steps": self._steps(call, is_in_layer or is_layer),
            "returns": self._texts(call.returns, values_only=True),
        }
        has_modes = is_layer and (self.tree.layers[call.module].name == PLUGIN_LAYER or depends_on_mode(call.module))
        return written | ({"fixed_mode": True} if has_modes and not call.follows_mode else {})

    def _texts(self, arguments: Data, *, values_only: bool) -> dict[str, str]:
        texts = {}
        for name, each in arguments.items():
            is_known = all(value in self._names or value.held is not None for value in values_in(each))
            if is_known and (not values_only or isinstance(each, Value)):
                try:
                    texts[name] = self.text(each)
                except UnwritableError:
                    texts[name] = "..."
        return texts

    def step(self, step: Step, call: ModuleCall | None = None, is_in_layer: bool = False) -> Data:
        written: Data = {"place": self.place(step.place)}
        try:
            text = self._expression(step)
        except UnwritableError as error:
            text = ""
            step.obstacle = step.obstacle or Obstacle(
                step.place, f"gives {step.name} {error}", call.module if call else None
            )
        if step.obstacle:
            # Within one of torch's layers it is none if the server has that layer.
            self.obstacles += [] if is_in_layer else [step.obstacle]
            written["obstacle"], text = step.obstacle.message, self.text(list(step.operands()))
        if step.name == ASSUME:
            return written | {"assume": text}
        for value in step.results:
            self._names[value] = f"{'t' if value.dtype else 'n'}{len(self._names)}"
        written |= {"results": [self._names[value] for value in step.results], "expr": text}
        if step.results[0].dtype is None:
            return written | {"value": step.results[0].number}
        written["types"] = [[dtype_name(value.dtype), list(value.shape)] for value in step.results]
        return written | ({"variable": step.variable} if step.variable else {})

    def _expression(self, step: Step) -> str:
        if step.name == ASSUME:
            return f"{self.text(step.args[0])} {step.args[1]} {self.text(step.args[2])}"
        if step.name == CHOICE:
            return self.text(step.args[0])
        if step.name in (GETITEM, ASSIGN):
            part = f"{self.text(step.args[0])}[{', '.join(map(self.text, step.index)) or '...'}]"
            return part if step.name == GETITEM else f"assign({part}, {self.text(step.args[2])})"
        arguments = list(map(self.text, step.args))
        if not step.name[0].isalpha():
            return f" {step.name} ".join(arguments) if len(arguments) > 1 else step.name + arguments[0]
        arguments += [f"{name}={self.text(each)}" for name, each in step.kwargs.items()]
        return f"{step.name}({', '.join(arguments)})"

    def text(self, argument: Any) -> str:
        match argument:
            case Value(held=None):
                return self._names[argument]
            case Value():
                return self._names.setdefault(argument, f"w{self._tensors[id(argument.held)]}")
            case Choice(True, False, None):
                return "training"
            case Choice(if_so, otherwise, present):
                test = f"{self.text(present)} is not None" if present else "training"
                return f"({self.text(if_so)} if {test} else {self.text(otherwise)})"
            case FollowsDtype():
                return argument.formula
            case list() | tuple() | range():
                return f"[{', '.join(map(self.text, argument))}]"
            case slice():
                parts = [
                    "" if each is None else self.text(each) for each in (argument.start, argument.stop, argument.step)
                ]
                return ":".join(parts).removesuffix(":")
            case bool() | None:
                return repr(argument)
            case int() | float():
                text = repr(int(argument) if isinstance(argument, int) else float(argument))
                return f"({text})" if math.copysign(1, argument) < 0 else text
            case str():
                return repr(str.__str__(argument))
            case torch.dtype():
                return dtype_name(argument)
        if argument is Ellipsis:
            return "..."
        if type(argument).__module__ == "numpy":
            return self.text(argument.tolist())
        if any(argument is kind for kind in (bool, int, float)):
            return self.text(torch.empty(0, dtype=argument).dtype)
        raise UnwritableError(f"an argument of type {type(argument).__name__}")


def _in_parts(tensor: torch.Tensor) -> Data:
    return {
        "kind": "constant",
        "complex": True,
        "shape": [*tensor.shape, 2],
        "dtype": dtype_name(tensor.dtype.to_real()),
    }


def written_places(places: dict[Place, int]) -> list[list[Any]]:
    return [[short_path(place.file), place.line] for place in places]


def not_capturable(place: Place, message: str, hint: str, node: str = "") -> Diagnostic:
    return Diagnostic("error", "not-capturable", message, node, short_path(place.file), place.line, hint=hint)


def short_path(file: str) -> str:
    """An installed file is named from its package, so that a trace says nothing of the folders above."""
    parts = PurePath(file).parts
    return "/".join(parts[parts.index("site-packages") + 1 :]) if "site-packages" in parts else file
