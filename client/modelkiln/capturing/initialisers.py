"""A module's first values: from the function that builds it, from an `init` function, or from its real tensors."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from modelkiln.capturing import literals
from modelkiln.capturing.forward import place_of_error, summary_of_error
from modelkiln.capturing.init_copies import blank_copy, settled, traceable
from modelkiln.capturing.init_tracer import InitTracer
from modelkiln.capturing.init_writer import (
    MOST_SAVED_VALUES,
    NoFormulaError,
    UnknownValuesError,
    draws_behind,
    real_init,
    written_init,
)
from modelkiln.capturing.literals import Data
from modelkiln.capturing.module_state import lru_caches
from modelkiln.capturing.module_tree import HeldTensor, ModuleTree
from modelkiln.capturing.steps import Place, Step, all_steps
from modelkiln.capturing.trace_writer import not_capturable
from modelkiln.capturing.user_code import place_of, user_frame
from modelkiln.errors import CaptureError, InvalidRequestError
from modelkiln.report_data import Diagnostic
from modelkiln.requests import dtype_name
from modelkiln.syntax import INIT_WAYS_OUT
from modelkiln.weights.elements import STORAGE

_PASS_A_BUILDER = "pass a function that builds the module, or init="
_SET_IN_TORCH = "set them with torch in init=; a checkpoint that has only such tensors replaces them, with partial=True"


@dataclass(eq=False)
class Built:
    module: nn.Module
    tracer: InitTracer | None = None
    """What ran the builder and `init`, if there was either."""
    errors: list[Diagnostic] = field(default_factory=list)
    _unknown: defaultdict[tuple[bool, str], list[str]] = field(default_factory=lambda: defaultdict(list))
    """Keys, by whether they are in the state dict, and by the reason."""
    _drawn_for: dict[Step, str] = field(default_factory=dict)
    _copies: list[tuple[Place, str, str]] = field(default_factory=list)

    def init_of(self, held: HeldTensor, is_needed: bool) -> Data | None:
        """The `init` of a tensor's record. Where one that is saved or needed has none, `finish` says why."""
        if held.kind == "constant" and not (is_needed or held.persistent):
            return None
        key = next(iter(held.keys), "a tensor that forward reads")
        try:
            if dtype_name(held.tensor.dtype) not in STORAGE and not held.is_in_parts:
                raise UnknownValuesError(f"are {dtype_name(held.tensor.dtype)}, which a spec does not have")
            if not self.tracer or (self._has_trained_weights and _is_untouched(held, self.tracer)):
                return real_init(held)
            return self._from_steps(key, held, self.tracer)
        except UnknownValuesError as error:
            if is_needed or held.persistent:
                self._unknown[held.persistent, str(error)].append(key)
        except NoFormulaError as error:
            self._refuse(error.args[0].place, f"the initialiser of {key} {error.args[0].message}", INIT_WAYS_OUT)
        return None

    def finish(self, *, weights_only: bool) -> list[tuple[Place, str]]:
        """Adds to `errors` what is unknown and needed, and returns the caveats."""
        caveats, here = [], place_of(user_frame())
        for (is_saved, reason), keys in self._unknown.items():
            message = f"the first values of {keys[0]}{f' and {len(keys) - 1} more' if keys[1:] else ''} {reason}"
            if is_saved and weights_only:
                self._refuse(here, message, _SET_IN_TORCH if self.tracer else _PASS_A_BUILDER)
            elif is_saved:
                effect = "torch's layers start as torch's do, and other tensors as zeros"
                caveats.append((here, f"{message}: {effect}; {_PASS_A_BUILDER}, or compile with a checkpoint"))
            elif weights_only:
                caveats.append((here, f"{message}: the spec leaves it out, so give it values before calling fill"))
            else:
                hint = "compute it with torch in a function that builds the module, or make it a persistent buffer"
                self._refuse(here, message, hint)
        if self._copies:
            place, key, other = self._copies[0]
            more = f" (and so for {len(self._copies) - 1} more)" if self._copies[1:] else ""
            caveats.append(
                (place, f"{key} comes from the same random draw as {other}{more}; the spec draws each apart")
            )
        return caveats

    @cached_property
    def _has_trained_weights(self) -> bool:
        """Whether the builder brought in real weights, of which not even the small ones are worth listing."""
        tracer, tensors = self.tracer, ModuleTree(self.module).tensors.values()
        large = (held for held in tensors if held.tensor.requires_grad and held.tensor.numel() > MOST_SAVED_VALUES)
        return tracer is not None and any(
            _is_untouched(held, tracer) and not literals.patterned(held.tensor) for held in large
        )

    def _from_steps(self, key: str, held: HeldTensor, tracer: InitTracer) -> Data:
        value = tracer.value_of(tracer.run(torch.view_as_real, [held.tensor], {}) if held.is_in_parts else held.tensor)
        data, draws = written_init(value, tracer), draws_behind(value)
        if draws and not held.persistent:
            raise UnknownValuesError("are random, and in no state dict")
        if shared := next((each for each in draws if each in self._drawn_for), None):
            self._copies.append((shared.place, key, self._drawn_for[shared]))
        self._drawn_for.update({each: key for each in draws if each not in self._drawn_for})
        return data

    def _refuse(self, place: Place, message: str, hint: str) -> None:
        error = not_capturable(place, message, hint)
        if not any((each.file, each.line, each.hint) == (error.file, error.line, hint) for each in self.errors):
            self.errors.append(error)


def built(source: nn.Module | Callable[[], nn.Module], init: Callable[[nn.Module], object] | None) -> Built:
    """Runs the builder and `init` on fake tensors. A module that is given is not changed."""
    if not callable(source) or not (init is None or callable(init)):
        raise InvalidRequestError("capture takes a torch module or a function that builds one, and a function as init")
    if isinstance(source, nn.Module) and init is None:
        return Built(source)
    tracer = InitTracer()
    try:
        module: Any = blank_copy(source, tracer) if isinstance(source, nn.Module) else None
        with tracer.tracing():
            module = source() if module is None else module
            if init and isinstance(module, nn.Module):
                init(module)
    except Exception as error:
        raise _failure(error, source) from error
    if not isinstance(module, nn.Module):
        raise InvalidRequestError(f"the function gives {type(module).__name__}, where a torch module is needed")
    for cache in lru_caches(module):
        cache.cache_clear()  # It may hold a fake tensor now.
    module = settled(module, tracer)
    result = Built(traceable(module, source, tracer) if isinstance(source, nn.Module) else module, tracer)
    decisions = (step.obstacle for step in all_steps(tracer.recording.root) if step.name in ("bool", "item"))
    for each in (*tracer.recording.obstacles, *filter(None, decisions)):
        result._refuse(each.place, f"the code that initialises the module {each.message}", INIT_WAYS_OUT)
    return result


def _is_untouched(held: HeldTensor, tracer: InitTracer) -> bool:
    return literals.is_readable(held.tensor) and tracer.value_of(held.tensor).step in tracer.literals


def _failure(error: Exception, source: Callable[..., object]) -> CaptureError:
    message = f"building it on fake tensors raises {summary_of_error(error)}"
    hint = "if it runs on real ones, pass the built module, and compile with a checkpoint"
    if isinstance(error, TypeError) and not isinstance(source, nn.Module) and _needs_arguments(source):
        hint = "it is called with no arguments: give a function that builds it, as in def build(): return Net(64)"
    return CaptureError("the module cannot be captured", [not_capturable(place_of_error(error), message, hint)])


def _needs_arguments(builder: Callable[..., object]) -> bool:
    try:
        inspect.signature(builder).bind()
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)  # A ValueError says that it has no signature.
    return False
