"""One traced run of a module's forward: in one mode, one dtype and one set of sizes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils import checkpoint

from modelkiln.capturing.custom_backward import is_plain_derivative, plain_forward
from modelkiln.capturing.decisions import Decision, Decisions, Site, Stopped
from modelkiln.capturing.generated import helpers_as_formulas
from modelkiln.capturing.host_random import watching_host_draws
from modelkiln.capturing.leaves import named_leaves
from modelkiln.capturing.module_state import restored
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.opaque import sample_result, unwirable_argument
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.shims import Shims
from modelkiln.capturing.signature import Signature
from modelkiln.capturing.state_changes import StateBefore, changes_in_place, definition_of, statistics_read_early
from modelkiln.capturing.steps import ModuleCall, Obstacle, Place, Step, Value, all_steps, mapped, values_in
from modelkiln.capturing.tracer import Tracer
from modelkiln.capturing.user_code import place_of, user_frame
from modelkiln.capturing.vectorising import broadcasting_vmap
from modelkiln.capturing.wrappers import bypassed, innermost
from modelkiln.collector import collector_paused
from modelkiln.torch_compat import (
    DisableTorchFunction,
    exporting,
    has_hooks,
    plain_attention,
    plain_fake_tensors,
    unchecked_samples,
)


@dataclass(frozen=True, slots=True)
class Conditions:
    """The sizes, dtype, mode and forced branches of one traced run."""

    sizes: Mapping[str, int]
    dtype: torch.dtype
    training: bool = True
    answers: Mapping[Place, bool] = field(default_factory=dict)
    """See `Recording.answers`."""
    forced: Mapping[Site, bool] = field(default_factory=dict)
    """How these comparisons of sizes come out, whatever the sizes."""
    last: Site | None = None
    """A comparison to stop at."""
    as_export: bool = True


@dataclass(slots=True)
class Run:
    call: ModuleCall
    """The root's. Its arguments are the model's inputs, and what it returns are the outputs."""
    obstacles: list[Obstacle]
    branches: dict[Place, Step]
    decisions: dict[Site, list[Decision]]
    error: Exception | None = None
    caveats: list[Obstacle] = field(default_factory=list)
    """What the spec leaves out, or does otherwise."""


def run_forward(tree: ModuleTree, signature: Signature, conditions: Conditions, shims: Shims) -> Run:
    """Traces `forward`, and again while a run installs new shims, since those came too late for that run."""
    while True:
        known = len(shims.installed)
        runner = _Runner(tree, conditions, shims)
        with restored(tree.root, runner.files_run), collector_paused():
            run = runner.run(signature)
        if len(shims.installed) == known:
            return run


class _Runner:
    def __init__(self, tree: ModuleTree, conditions: Conditions, shims: Shims) -> None:
        self.tree, self.conditions = tree, conditions
        self.recording = Recording(tree.root, shims)
        self.tracer = Tracer(self.recording, self._twin)
        self.recording.answers = conditions.answers
        self._is_in_opaque = False
        self._before = StateBefore(tree)
        self.recording.decisions = Decisions(conditions.forced, conditions.last)

    def run(self, signature: Signature) -> Run:
        root, call = self.tree.root, self.recording.root
        run = Run(call, self.recording.obstacles, self.recording.branches, self.recording.decisions.made)
        run.caveats = self.recording.caveats
        call.place = definition_of(root)
        tensors = self._new_inputs(signature)
        call.arguments = mapped(tensors, self.tracer.value_of)
        args, kwargs = signature.bound(tensors)
        self._watch_submodules()
        try:
            with self._tracing() as has_drawn:
                root.train(self.conditions.training)  # It may change weights, as where eval() merges an adapter.
                leaves = dict(named_leaves(root(*args, **kwargs)))
                call.returns = self._values(leaves)
                if has_drawn():
                    message = "draws from Python's or NumPy's generator, and the spec always has what it drew this time"
                    run.caveats.append(Obstacle(call.place, message, root))
        except Stopped:
            return run
        except Exception as error:
            run.error = error
            return run
        for name in (name for name, each in leaves.items() if name not in call.returns and each is not None):
            run.caveats.append(Obstacle(call.place, f"returns {name}, which is no tensor and is left out", root))
        run.obstacles += [*changes_in_place(self.tree, call, self.tracer.overwritten), *self._before.replaced_tensors()]
        run.obstacles += statistics_read_early(self.tree, call)
        run.caveats += self._before.advanced_counters()
        if not self.conditions.forced and (kept := self._before.kept_values(self.tracer.carried)):
            run.caveats += [kept[value] for value in self._read_by_next_call(signature) if value in kept]
        return run

    def _new_inputs(self, signature: Signature) -> dict[str, torch.Tensor]:
        return {
            name: self.tracer.new_input(each.shape_at(self.conditions.sizes), self._cast(each.dtype or self.tree.dtype))
            for name, each in signature.inputs.items()
        }

    @contextmanager
    def _tracing(self) -> Iterator[Callable[[], bool]]:
        with (
            bypassed(self.tree.root),
            exporting(self.conditions.as_export),
            plain_attention(),
            plain_fake_tensors(),
            unchecked_samples(),
            patch.object(torch, "manual_seed", self._seed),
            broadcasting_vmap(self.recording, self.tracer.value_of),
            watching_host_draws() as has_drawn,
            helpers_as_formulas(self.tree.paths),
            self._watching_autograd(),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
            self.tracer,
        ):
            yield has_drawn

    def _seed(self, seed: int) -> torch.Generator:
        self.recording.caveats.append(self.recording.obstacle("seeds torch's generator, and the spec does not"))
        return torch.default_generator

    def _read_by_next_call(self, signature: Signature) -> list[Value]:
        """Tells state from a tensor that is only kept to be looked at. That call is no part of the run."""
        self.recording.start_again()
        args, kwargs = signature.bound(self._new_inputs(signature))
        with suppress(Exception, Stopped), self._tracing():
            self.recording.calls[0].returns = self._values(dict(named_leaves(self.tree.root(*args, **kwargs))))
        call = self.recording.calls[0]
        return [*values_in(call.returns), *(value for step in all_steps(call) for value in step.operands())]

    def files_run(self) -> set[str]:
        return {step.place.file for step in all_steps(self.recording.root)}

    def _cast(self, dtype: torch.dtype) -> torch.dtype:
        return self.conditions.dtype if dtype == self.tree.dtype else dtype

    def _twin(self, tensor: torch.Tensor) -> Value:
        held = self.tree.held(tensor)
        is_weight = held.kind == "parameter"
        is_unknown = is_weight or held.persistent or type(tensor) is not torch.Tensor or tensor.is_meta
        dtype = tensor.dtype if held.kind == "constant" else self._cast(tensor.dtype)
        return Value(None, dtype, tuple(tensor.shape), held=tensor, from_data=is_unknown, differentiable=is_weight)

    def _values(self, leaves: dict[str, Any]) -> dict[str, Any]:
        return {name: self.tracer.value_of(each) for name, each in leaves.items() if isinstance(each, torch.Tensor)}

    def _watch_submodules(self) -> None:
        """`restored` takes these hooks off again."""
        for module in self.tree.paths:
            if has_hooks(module, backward=True):
                self.recording.obstacles.append(Obstacle(definition_of(module), "has a backward hook", module))
            if isinstance(module, torch.jit.ScriptModule):
                message = "is TorchScript, whose steps cannot be seen: capture it before it is scripted"
                self.recording.obstacles.append(Obstacle(definition_of(self.tree.root), message, module))
            elif module is not self.tree.root:
                module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)
                if module in self.tree.layers and self.tree.layers[module].is_opaque:
                    vars(module)["forward"] = partial(self._run_opaque, module)

    def _run_opaque(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_opaque:
            return type(module).forward(module, *args, **kwargs)
        with DisableTorchFunction(), patch.object(self, "_is_in_opaque", True):
            if name := unwirable_argument(module, args, kwargs):
                message = f"is a plugin, and is called with {name}, which is no tensor"
                self.recording.obstacles.append(self.recording.obstacle(message))
            result = sample_result(module, args, kwargs, lambda tensor: self.tracer.variable(tensor).fake)
            given = [*values_in(self.recording.calls[-1].arguments), *module.parameters()]
            tensors = [each for _, each in named_leaves(result) if isinstance(each, torch.Tensor)]
            step = self.tracer.record_opaque(given, tensors)
        step.obstacle = self.recording.obstacle("cannot be a node of its own, since its tensors are read outside it")
        return result

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_in_opaque:
            return
        if module in self.tree.layers and self._before.is_reconfigured(module):
            del self.tree.layers[module]  # Its params are not those that this call has.
        names = [*_positional_names(type(innermost(module))), *(f"x_{index}" for index in range(len(args)))]
        given = dict(named_leaves({**dict(zip(names, args, strict=False)), **kwargs}))
        call = ModuleCall(module, place_of(user_frame()), follows_mode=module.training == self.conditions.training)
        call.arguments = {name: self.tracer.value_of(each) for name, each in given.items()}
        self.recording.calls[-1].steps.append(call)
        self.recording.calls.append(call)

    def _leave(self, module: nn.Module, args: object, result: Any) -> None:
        if self._is_in_opaque:
            return
        self.recording.calls[-1].returns = self._values(dict(named_leaves(result)))
        self.recording.calls.pop()

    @contextmanager
    def _watching_autograd(self) -> Iterator[None]:
        """Checkpointing changes no result, so it is skipped. A backward that is not the derivative cannot be said."""
        unwatched = vars(torch.autograd.Function)["apply"]

        def apply(function: type, *args: Any, **kwargs: Any) -> Any:
            with patch.object(self.recording, "is_in_known_function", True):
                return unwatched.__get__(None, function)(*args, **kwargs)

        def watched(function: type, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_opaque:
                return apply(function, *args, **kwargs)
            if function is checkpoint.CheckpointFunction:
                return args[0](*args[2:])
            obstacle = self.recording.obstacle(f"calls {function.__name__}, which has a backward of its own")
            operands = [self.tracer.value_of(each) for each in args if isinstance(each, torch.Tensor)]
            if torch.is_grad_enabled() and any(value.differentiable for value in operands):
                if not kwargs and is_plain_derivative(function, apply, args):
                    message = f"calls {function.__name__}, whose backward gave autograd's gradients, and is left out"
                    self.recording.caveats.append(self.recording.obstacle(message))
                    return plain_forward(function, args)
                self.recording.obstacles.append(obstacle)
            return apply(function, *args, **kwargs)

        with patch.object(torch.autograd.Function, "apply", classmethod(watched)):
            yield


def _positional_names(kind: type[nn.Module]) -> list[str]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return list(code.co_varnames[1 : code.co_argcount]) if code else []
