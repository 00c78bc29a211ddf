"""The tracer: a torch function mode that runs each call on fake tensors, and records it as the user wrote it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from modelkiln import torch_compat
from modelkiln.capturing.aliases import Variable, assigned, is_part, read, write
from modelkiln.capturing.calls import TorchCall, is_composite, name_of, spelled
from modelkiln.capturing.fakes import Fakes
from modelkiln.capturing.generated import FormulaFunction
from modelkiln.capturing.numbers import TracedNumber, plain
from modelkiln.capturing.python_values import PythonValues, stand_in
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.steps import ASSIGN, KEEP_VALUES, Step, Value, mapped, steps_behind
from modelkiln.capturing.tensor_methods import TensorMethods

_NAMESPACES = ("torch.", "F.", "Tensor.", "init.")
_RESHAPES_IN_PLACE = frozenset(
    ["Tensor.unsqueeze_", "Tensor.squeeze_", "Tensor.transpose_", "Tensor.t_", "Tensor.detach_"]
)


class Tracer(TorchFunctionMode):
    """Records each torch call. No tensor from outside the run is read or changed: a fake twin stands for each.

    `twin_of` makes the Value of such a tensor, and so gives its twin's dtype.
    """

    def __init__(self, recording: Recording, twin_of: Callable[[torch.Tensor], Value]) -> None:
        self.recording = recording
        self._fakes = Fakes()
        self.overwritten: list[tuple[Value, Step]] = []
        """The tensors from outside that were changed in place, each with the step that did it."""
        self._twin_of = twin_of
        self._variables: dict[int, tuple[torch.Tensor, Variable]] = {}
        self._outside: dict[Variable, Value] = {}
        self._python = PythonValues(recording, self.value_of)
        self._handlers: dict[str, Callable[..., Any]] = {
            **TensorMethods(recording, self.variable, self.run).handlers,
            **dict.fromkeys(("Tensor.requires_grad_", "Tensor.requires_grad="), self._set_requires_grad),
            "Tensor.data=": self._set_data,
            "Tensor.__setitem__": self._setitem,
            **self._python.handlers,
            "Tensor._is_all_true": lambda tensor: self.run(torch.tensor, [self._python.checked(tensor)], {}),
        }

    def new_input(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        value = Value(
            None, dtype, tuple(shape), from_data=True, from_sizes=True, differentiable=dtype.is_floating_point
        )
        fake = self._fake_like(value)
        self._variables[id(fake)] = fake, Variable(fake, value)
        return fake

    def value_of(self, argument: Any) -> Any:
        """What a step holds for an argument."""
        if isinstance(argument, TracedNumber):
            return argument.value
        if not isinstance(argument, torch.Tensor):
            return argument
        return read(self.variable(argument), self.recording)

    def variable(self, tensor: torch.Tensor) -> Variable:
        if id(tensor) not in self._variables:
            with torch_compat.DisableTorchFunction():
                value = self._twin_of(tensor)
                variable = Variable(self._fake_like(value), value)
            self._variables[id(tensor)], self._outside[variable] = (tensor, variable), value
        return self._variables[id(tensor)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, FormulaFunction):
            return self._run_formula(function.spelled(args, kwargs or {}), function.shaped, args, kwargs or {})
        if is_composite(function):
            with self:
                return redispatch_function(function, types, args, kwargs)
        if handler := self._handlers.get(name_of(function)):
            return handler(*args, **kwargs or {})
        return self.run(function, list(args), kwargs or {})

    def run(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        if name.startswith(("torch._set_", "profiler.")):
            return function(*args, **kwargs)
        if name in _RESHAPES_IN_PLACE:
            return self._reshape_in_place(function, args, kwargs)
        if name in ("torch.cat", "torch.concat") and args:
            args = [[each for each in args[0] if not self._is_placeholder(each)] or args[0], *args[1:]]
        function, args, kwargs = self._python.with_known_values(function, args, kwargs)
        try:
            result, obstacle = self._on_fakes(function, args, kwargs)
        except (RuntimeError, IndexError):
            # The user's code may catch it and go another way, which holds only for these sizes.
            self.recording.pin(mapped([args, kwargs], self.value_of))
            raise
        is_several = isinstance(result, list | tuple)
        tensors = [each for each in (result if is_several else [result]) if isinstance(each, torch.Tensor)]
        if not tensors and not obstacle and name.startswith(_NAMESPACES):
            return result
        call = spelled(function, args, kwargs, result)
        step = self._record(call, tensors)
        if not name.startswith(_NAMESPACES):
            obstacle = f"calls the custom op {name}"
        if obstacle:
            step.obstacle = self.recording.obstacle(obstacle)
            self.recording.obstacles += [] if tensors else [step.obstacle]
        if call.target is not None:
            self._overwrite(call.target, step)
            return call.target
        made = {
            id(tensor): self._adopt(tensor, value, call) for tensor, value in zip(tensors, step.results, strict=True)
        }
        if all(id(tensor) == key for key, tensor in made.items()):
            return result
        return type(result)([made.get(id(each), each) for each in result]) if is_several else made[id(result)]

    def carried(self, old: object, new: object) -> Value | None:
        """The value of `new`, if it is a tensor that this run made from an input, a draw or the `old` one."""
        if id(new) not in self._variables or (value := self._variables[id(new)][1].value).held is not None:
            return None
        steps = steps_behind([value])
        sources = [each.held for step in steps for each in step.operands() if not each.step]
        is_cache = not value.from_data or (sources and all(each is not None for each in sources))
        is_changed = any(step.name not in KEEP_VALUES for step in steps)
        return (
            value if not is_cache or (is_changed and old is not None and any(each is old for each in sources)) else None
        )

    def record_opaque(self, operands: list[Any], results: list[torch.Tensor]) -> Step:
        """A step whose results, which have been made elsewhere, may depend on all its operands in any way."""
        step = self.recording.add("opaque", mapped(operands, self.value_of), like=results)
        for tensor, value in zip(results, step.results, strict=True):
            value.from_data = value.from_sizes = True
            self._variables[id(tensor)] = tensor, Variable(self._fake_like(value), value)
        return step

    def _run_formula(self, call: TorchCall, shaped: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result, _ = self._on_fakes(shaped, list(args), kwargs)
        tensors = list(result) if isinstance(result, tuple) else [result]
        values = self._record(call, tensors).results
        made = [self._adopt(self._fake_like(value), value, call) for value in values]
        return tuple(made) if isinstance(result, tuple) else made[0]

    def _record(self, call: TorchCall, results: list[torch.Tensor]) -> Step:
        args, kwargs = mapped(call.args, self.value_of), mapped(call.kwargs, self.value_of)
        step = self.recording.add(call.name, args, kwargs, results, call.function)
        # A formula's new tensors have the model's dtype, and torch's have the default one.
        is_factory = not any(value.dtype for value in step.operands())
        if is_factory and results and results[0].is_floating_point() and kwargs.get("dtype") is None:
            step.kwargs["dtype"] = results[0].dtype
        return step

    def _on_fakes(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, str]:
        """The result, and why it is only a guess, if it is."""

        def fake(argument: Any) -> Any:
            return self.variable(argument).fake if isinstance(argument, torch.Tensor) else plain(argument)

        args, kwargs = mapped(args, fake), mapped(kwargs, fake)
        kwargs |= {"device": "cpu"} if kwargs.get("device") is not None else {}
        if function is torch.Tensor.to:
            args = [torch.device("cpu") if isinstance(each, str | torch.device) else each for each in args]
        try:
            return self._fakes.call(function, args, kwargs), ""
        except torch_compat.fake_tensor_failures():
            pass
        except RuntimeError:
            if name_of(function).startswith(_NAMESPACES):  # Otherwise it is a custom op with no rule for fake tensors.
                raise
        result = function(*mapped(args, stand_in), **mapped(kwargs, stand_in))
        result = mapped(result, lambda each: self._fake_like(each) if isinstance(each, torch.Tensor) else each)
        name = name_of(function).rpartition(".")[2]
        what = "indexes by a mask or a tensor's value" if name == "__getitem__" else f"calls {name}"
        return result, f"{what}, so a shape or a Python value depends on the data"

    def _adopt(self, tensor: torch.Tensor, value: Value, call: TorchCall) -> torch.Tensor:
        """Makes a result a variable of its own, even where torch gave back its argument."""
        if id(tensor) in self._variables or any(tensor is self._fake_of(each) for each in call.args):
            if call.args and tensor is self._fake_of(call.args[0]):  # It keeps its gradient, even under no_grad.
                value.under_no_grad &= self.variable(call.args[0]).value.under_no_grad
            tensor = self._fakes.alias(tensor)
        variable = Variable(tensor, value)
        first = self._fake_of(call.args[0]) if call.args else None
        if first is not None and first.untyped_storage() is tensor.untyped_storage():
            base = self.variable(call.args[0])
            variable = Variable(tensor, value, base.memory, base.memory.version, base, value)
        self._variables[id(tensor)] = tensor, variable
        return tensor

    def _overwrite(self, tensor: torch.Tensor, step: Step) -> None:
        variable, (value,) = self.variable(tensor), step.results
        before = read(variable, self.recording)
        dtypes = {each.dtype for each in step.operands()} - {None, value.dtype, torch.bool}
        if step.name != ASSIGN and dtypes - ({torch.int64} if tensor.is_floating_point() else set()):
            cast = self.recording.add("Tensor.type_as", [value, before], like=[value], function=torch.Tensor.type_as)
            value = cast.results[0]
        if before.differentiable and not before.under_no_grad and not torch.is_grad_enabled():
            step.obstacle = self.recording.obstacle("changes a tensor in place under no_grad, which its gradient skips")
        owner = write(variable, value, self.recording)
        if owner in self._outside:
            self.overwritten.append((self._outside[owner], step))

    def _reshape_in_place(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        tensor: torch.Tensor = args[0]
        view = self.run(getattr(torch.Tensor, function.__name__.removesuffix("_")), args, kwargs)
        self._variables[id(tensor)] = tensor, self.variable(view)
        return tensor

    def _setitem(self, tensor: torch.Tensor, index: Any, value: Any) -> None:
        if isinstance(value, torch.Tensor) and is_part(
            self.variable(value), self.variable(tensor), mapped(index, self.value_of)
        ):
            return  # As `x[i] += y` ends, when the sum is there already.
        call = TorchCall(ASSIGN, [tensor, mapped(index, self._python.as_size), self._row(value)], {}, assigned)
        self._overwrite(tensor, self._record(call, [self.variable(tensor).fake]))

    def _row(self, source: Any) -> Any:
        """What is assigned. A `squeeze()` would drop its one axis too at a size of 1, which broadcasting undoes."""
        match self.value_of(source):
            case Value(Step("Tensor.squeeze" | "torch.squeeze", [Value() as whole], options), shape=[_]) if not options:
                if (base := self.variable(source).base) and read(base, self.recording) is whole:
                    ones = tuple(axis for axis, size in enumerate(whole.shape) if size == 1)
                    return self.run(torch.squeeze, [base.fake, ones], {})
        return source

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        variable = self.variable(tensor)
        has_gradient = variable not in self._outside and self.value_of(tensor).differentiable
        detached = self.variable(self.run(torch.Tensor.detach, [data], {}))
        self._variables[id(tensor)] = tensor, detached
        if has_gradient and detached.value.step:
            message = "sets a tensor's .data, which its gradient skips: write x + (new - x).detach()"
            detached.value.step.obstacle = self.recording.obstacle(message)
        if variable in self._outside and detached.value.step:
            self.overwritten.append((self._outside[variable], detached.value.step))

    def _set_requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        is_weight = isinstance(tensor, torch.nn.Parameter) and self.variable(tensor) in self._outside
        if is_weight and requires_grad != tensor.requires_grad:
            self.recording.obstacles.append(
                self.recording.obstacle("freezes or unfreezes a parameter as it runs: do so as it is built")
            )
        return tensor

    def _is_placeholder(self, tensor: torch.Tensor) -> bool:
        """`torch.tensor([])`, which `cat` skips whatever the other shapes are. An empty cache starts as one."""
        value = self.variable(tensor).value
        return value.shape == (0,) and not value.from_sizes

    def _fake_of(self, argument: Any) -> torch.Tensor | None:
        return self.variable(argument).fake if isinstance(argument, torch.Tensor) else None

    def _fake_like(self, other: Value | torch.Tensor) -> torch.Tensor:
        with torch_compat.DisableTorchFunction():
            return self._fakes.empty(tuple(other.shape), other.dtype)
