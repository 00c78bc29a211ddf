"""The record of one run: appends steps to the module call that is running, and works out values that are constant."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from modelkiln import torch_compat
from modelkiln.capturing.decisions import Decision, Decisions, Stopped
from modelkiln.capturing.numbers import TracedFloat, TracedInt, TracedNumber
from modelkiln.capturing.shims import Shims
from modelkiln.capturing.steps import ASSUME, ModuleCall, Obstacle, Place, Step, Value, mapped, steps_behind, values_in
from modelkiln.capturing.user_code import assigned_variable, calling_frame, is_users, place_of, user_frame
from modelkiln.errors import InvalidRequestError

MAX_STEPS = 1_000_000

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_RANDOM = re.compile(
    r".*\.(rand.*|.*dropout.*|.*normal|.*uniform|bernoulli|multinomial|poisson|exponential|cauchy|geometric"
    r"|gumbel_softmax|orthogonal|empty.*|new_empty)"
)
_READS_NO_ELEMENTS = re.compile(r"size|Tensor\.new_.*|torch\..*_like")


class Recording:
    def __init__(self, root: torch.nn.Module, shims: Shims) -> None:
        self.root = ModuleCall(root, Place())
        self.calls = [self.root]
        """Those that are running, the innermost last."""
        self.obstacles: list[Obstacle] = []
        self.caveats: list[Obstacle] = []
        self.answers: Mapping[Place, bool] = {}
        """What a condition on data is taken to be, by its place. The default is false."""
        self.branches: dict[Place, Step] = {}
        """The conditions on data that were met."""
        self.decisions = Decisions()
        self._shims = shims
        self._step_count = 0
        self.is_in_known_function = False
        """Whether an autograd Function is running that has been dealt with where it was called."""

    def start_again(self) -> None:
        """What is recorded from now on is kept apart from all before it."""
        self.calls = [ModuleCall(self.root.module, Place())]
        self.obstacles, self.caveats, self.branches, self.decisions = [], [], {}, Decisions()

    def obstacle(self, message: str) -> Obstacle:
        return Obstacle(place_of(user_frame()), message, self.calls[-1].module)

    def add(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        like: Sequence[Value | torch.Tensor] = (),
        function: Callable[..., Any] | None = None,
    ) -> Step:
        """Appends a step, whose results have the shapes and dtypes of those in `like`."""
        self._step_count += 1
        if self._step_count > MAX_STEPS:
            raise InvalidRequestError(f"the module makes more than {MAX_STEPS:,} calls of torch, which is the limit")
        frame = user_frame()
        self._shims.install_type(frame.f_code, frame.f_globals)
        step = Step(name, list(args), kwargs or {}, place_of(frame), [], function, assigned_variable(frame))
        operands = list(step.operands())
        read = (
            operands[1:]
            if _READS_NO_ELEMENTS.fullmatch(name)
            else operands[:1]
            if name == "Tensor.type_as"
            else operands
        )
        from_data = bool(_RANDOM.fullmatch(name)) or any(value.from_data for value in read)
        from_sizes = any(value.from_sizes for value in operands)
        has_gradient = name != "Tensor.detach" and any(value.differentiable for value in read)
        # An `apply` that was bound before the trace began, as in `swish = Swish.apply`, is called unseen.
        is_unseen = has_gradient and not self.is_in_known_function and torch_compat.is_in_autograd_function()
        if is_unseen and any(value.differentiable and not value.under_no_grad for value in read):
            step.obstacle = self.obstacle("runs an autograd Function, which has a backward of its own")
        for each in like:
            differentiable = has_gradient and each.dtype is not None and each.dtype.is_floating_point
            value = Value(step, each.dtype, tuple(each.shape), 0, None, from_data, from_sizes, differentiable)
            value.under_no_grad = differentiable and not torch.is_grad_enabled()
            step.results.append(value)
        self.calls[-1].steps.append(step)
        return step

    def number(self, name: str, operands: list[Any], result: float) -> TracedNumber:
        (value,) = self.add(name, list(map(_value_of, operands)), like=[Value()]).results
        value.number = result
        return (TracedFloat if isinstance(result, float) else TracedInt)(self, value)

    def assume(self, left: Any, comparison: str, right: Any, builtin: str = "") -> Step:
        frame = user_frame()
        self._shims.install(frame.f_code, frame.f_globals, builtin)
        return self.add(ASSUME, [_value_of(left), comparison, _value_of(right)])

    def decide(self, left: Any, sign: str, right: Any, holds: bool) -> bool:
        """The outcome of a comparison, which is then assumed."""
        if on_data := [each for each in map(_value_of, (left, right)) if isinstance(each, Value) and each.from_data]:
            return self.branch(on_data[0])
        frame = calling_frame()
        site = frame.f_code, frame.f_lasti
        outcome = self.decisions.forced.get(site, holds)
        assumption = self.assume(left, sign if holds else _OPPOSITES[sign], right)
        if is_users(frame):
            decision = Decision(_value_of(left), sign, _value_of(right), holds, outcome, assumption)
            self.decisions.made.setdefault(site, []).append(decision)
        if site == self.decisions.last:
            raise Stopped
        return outcome

    def branch(self, condition: Value) -> bool:
        """What a condition on data is taken to be."""
        step = self.add("bool", [condition])
        step.obstacle = self.obstacle("decides by a tensor's values what to run")
        self.branches.setdefault(step.place, step)
        return self.answers.get(step.place, False)

    def computed(self, value: Value) -> torch.Tensor:
        """The real tensor of a value that does not depend on data. The sizes that went into it are pinned."""
        known: dict[Value, Any] = {}

        def real(argument: Any) -> Any:
            if not isinstance(argument, Value):
                return argument
            if argument.dtype is None:
                self.assume(argument, "==", argument.number)
                return argument.number
            if argument.from_data:
                self.pin_shape(argument)
                return torch.empty((), dtype=argument.dtype).expand(argument.shape)
            return known.get(argument, argument.held)

        for step in steps_behind([value], lambda operand: operand.dtype is not None and not operand.from_data):
            assert step.function
            result = step.function(*mapped(step.args, real), **mapped(step.kwargs, real))
            known.update(step.paired(result))
        tensor: torch.Tensor = real(value)
        return tensor

    def size(self, value: Value, axis: int) -> Any:
        return self.number("size", [value, axis], value.shape[axis]) if value.from_sizes else value.shape[axis]

    def pin(self, arguments: Any) -> None:
        for value in values_in(arguments):
            if value.dtype is None:
                self.assume(value, "==", value.number)
            else:
                self.pin_shape(value)

    def pin_shape(self, value: Value) -> None:
        for axis, size in enumerate(value.shape if value.from_sizes else ()):
            self.assume(self.size(value, axis), "==", size)


def _value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, TracedNumber) else operand
