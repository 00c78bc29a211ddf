"""A module's first values: from the function that builds it, from an `init` function, or from its real tensors."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from modelkiln.capturing import literals
from modelkiln.capturing.forward import place_of_error
from modelkiln.capturing.init_tracer import InitTracer
from modelkiln.capturing.init_writer import UnknownValuesError, UnsayableError, draws_behind, written_init
from modelkiln.capturing.literals import Data
from modelkiln.capturing.module_tree import HeldTensor, ModuleTree
from modelkiln.capturing.steps import Place, Step, all_steps
from modelkiln.capturing.trace_writer import short_path
from modelkiln.capturing.user_code import place_of, user_frame
from modelkiln.errors import CaptureError, InvalidRequestError
from modelkiln.report_data import Diagnostic
from modelkiln.requests import dtype_name
from modelkiln.weights.elements import STORAGE

_MOST_SAVED_VALUES = 4096
"""A persistent buffer with more is taken for trained state."""
_STATISTICS = ("running_mean", "running_var")
_MOST_REAL_CONSTANTS = 1 << 20
_ALREADY_INITIALISED = "_is_hf_initialized"
"""transformers skips what has this mark."""
_PASS_A_BUILDER = "pass a function that builds the module, or init="
_ANOTHER_INIT = "give it another initialiser with init=, or pass the built module and compile with a checkpoint"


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
                raise UnknownValuesError(f"is {dtype_name(held.tensor.dtype)}, which a spec does not have")
            return self._from_steps(key, held, self.tracer) if self.tracer else _from_real(held)
        except UnknownValuesError as error:
            if is_needed or held.persistent:
                self._unknown[held.persistent, str(error)].append(key)
        except UnsayableError as error:
            self._refuse(error.args[0].place, f"the initialiser of {key} {error.args[0].message}", _ANOTHER_INIT)
        return None

    def finish(self, *, weights_only: bool) -> list[tuple[Place, str]]:
        """Adds to `errors` what is unknown and needed, and returns the caveats."""
        caveats, here = [], place_of(user_frame())
        for (is_saved, reason), keys in self._unknown.items():
            message = f"{keys[0]} {reason}" + (f", and so for {len(keys) - 1} more" if keys[1:] else "")
            if is_saved and weights_only:
                self._refuse(here, message, f"{_PASS_A_BUILDER}; it must give every tensor its values, in torch")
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

    def _from_steps(self, key: str, held: HeldTensor, tracer: InitTracer) -> Data:
        value = tracer.value_of(tracer.run(torch.view_as_real, [held.tensor], {}) if held.is_in_parts else held.tensor)
        data, draws = written_init(value, tracer), draws_behind(value)
        if draws and not held.persistent:
            raise UnknownValuesError("is random, and in no state dict")
        if shared := next((each for each in draws if each in self._drawn_for), None):
            self._copies.append((shared.place, key, self._drawn_for[shared]))
        self._drawn_for.update({each: key for each in draws if each not in self._drawn_for})
        return data

    def _refuse(self, place: Place, message: str, hint: str) -> None:
        error = Diagnostic("error", "not-capturable", message, "", short_path(place.file), place.line, hint=hint)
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
        module: Any = _blank_copy(source, tracer) if isinstance(source, nn.Module) else None
        with tracer.tracing():
            module = source() if module is None else module
            if init and isinstance(module, nn.Module):
                init(module)
    except Exception as error:
        raise _failure(error) from error
    if not isinstance(module, nn.Module):
        raise InvalidRequestError(f"the function gives {type(module).__name__}, where a torch module is needed")
    _settle(module, tracer)
    result = Built(_traceable(module, source, tracer) if isinstance(source, nn.Module) else module, tracer)
    decisions = (step.obstacle for step in all_steps(tracer.recording.root) if step.name in ("bool", "item"))
    for each in (*tracer.recording.obstacles, *filter(None, decisions)):
        result._refuse(each.place, f"the code that initialises the module {each.message}", _ANOTHER_INIT)
    return result


def _from_real(held: HeldTensor) -> Data:
    tensor = torch.view_as_real(held.tensor.resolve_conj()) if held.is_in_parts else held.tensor
    if not literals.is_readable(tensor):
        raise UnknownValuesError("has first values that are not known")
    if held.persistent and (held.kind == "parameter" or held.keys[0].endswith(_STATISTICS)):
        data = literals.patterned(tensor)
    else:
        is_small = not held.persistent or tensor.numel() <= _MOST_SAVED_VALUES
        data = literals.patterned(tensor) or (literals.listed(tensor) if is_small else None)
    if data is None and held.persistent:
        raise UnknownValuesError("has first values that are not known")
    if data is None:
        raise UnknownValuesError(f"has more than {literals.MAX_VALUES:,} values, with no pattern")
    return data


def _blank_copy(module: nn.Module, tracer: InitTracer) -> nn.Module:
    """A copy whose tensors have no memory. Each starts as the original, unless that may have been drawn or trained."""
    memo: dict[int, Any] = {}
    for key, held in ModuleTree(module).tensors.items():
        tensor = held.tensor
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        blank = memo[key] = nn.Parameter(blank, tensor.requires_grad) if held.kind == "parameter" else blank
        if type(tensor) is type(blank):
            vars(blank).update({name: each for name, each in vars(tensor).items() if name != _ALREADY_INITIALISED})
        try:
            tracer.originals[id(blank)] = tensor if not held.persistent or _from_real(held) else None
        except UnknownValuesError:
            tracer.originals[id(blank)] = None
    copied: nn.Module = copy.deepcopy(module, dict(memo))
    for each in copied.modules():
        vars(each).pop(_ALREADY_INITIALISED, None)
    for blank in memo.values():
        tracer.variable(blank)
    return copied


def _settle(root: nn.Module, tracer: InitTracer) -> None:
    """Replaces each fake tensor of the module by one on meta, or by its values if forward may need to read them."""
    settled = {}
    for key, held in ModuleTree(root).tensors.items():
        value = tracer.value_of(held.tensor)
        is_constant = not (held.persistent or value.from_data) and math.prod(value.shape) <= _MOST_REAL_CONSTANTS
        tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
        tensor = tracer.recording.computed(value).detach() if is_constant else tensor
        settled[key] = nn.Parameter(tensor, held.tensor.requires_grad) if held.kind == "parameter" else tensor
        tracer.stand_for(settled[key], held.tensor)
    for module in root.modules():
        # A recurrent layer lists its weights a second time.
        for holder in [vars(module), *(each for each in vars(module).values() if isinstance(each, dict | list))]:
            for name, each in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if id(each) in settled:
                    holder[name] = settled[id(each)]


def _traceable(copied: nn.Module, original: nn.Module, tracer: InitTracer) -> nn.Module:
    """The original if `init` changed no more than values, since closures in the copy still refer to it."""
    ours, theirs = (list(ModuleTree(each).tensors.values()) for each in (copied, original))

    def layout(tensors: list[HeldTensor]) -> list[object]:
        return [(each.keys, each.tensor.shape, each.tensor.dtype, each.tensor.requires_grad) for each in tensors]

    if layout(ours) != layout(theirs):
        return copied
    for mine, other in zip(ours, theirs, strict=True):
        tracer.stand_for(other.tensor, mine.tensor)
    return original


def _failure(error: Exception) -> CaptureError:
    file, line = place_of_error(error)
    message = f"building it on fake tensors raises {type(error).__name__}: {' '.join(str(error).split()):.300}"
    hint = "if it runs on real ones, pass the built module, and compile with a checkpoint"
    diagnostic = Diagnostic("error", "not-capturable", message, "", short_path(file), line, hint=hint)
    return CaptureError("the module cannot be captured", [diagnostic])
