"""One call of a torch.nn module, in the catalog's terms: its tensors by port, and its other arguments as params."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.program import Number, Operand, Tensor
from modelkiln_service.capture.step_text import plain_value, values_read
from modelkiln_service.capture.trace import CallRecord, StepRecord
from modelkiln_service.catalog.attention_rule import AttentionUse
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import Size, Symbolic

_PORTS = {"hx_0": "h_0", "hx_1": "c_0", "x": "input", "log_input": "input", "input_": "input", "target_": "target"}
"""Where torch's argument has another name."""
_RESULTS = {"output": 0, "output_0": 0, "output_1": 1, "output_1_0": 1, "output_1_1": 2, "loss": 1}
"""The position of each result's port."""
_ATTENTION = AttentionUse("query", "key", "attn_mask", "key_padding_mask", "is_causal")


def not_a_layer(reason: str) -> Problem:
    return Problem(Code.NOT_CAPTURABLE, reason)


def inner_steps(record: CallRecord) -> Iterator[StepRecord]:
    for call in _calls(record):
        yield from (step for step in call.steps if isinstance(step, StepRecord))


def _calls(record: CallRecord) -> Iterator[CallRecord]:
    yield record
    for step in record.steps:
        if isinstance(step, CallRecord):
            yield from _calls(step)


def check_self_contained(record: CallRecord, path: str, held: HeldTensors) -> None:
    """Checks that a call reads only its arguments and its state dict, and that `train()` reaches all of it."""
    if any(call.fixed_mode for call in _calls(record)):
        raise not_a_layer("does not follow train() and eval()")
    steps, results = list(inner_steps(record)), list(record.returns.values())
    made = {name for step in steps for name in step.results}
    if not results or len(set(results)) < len(results) or not made.issuperset(results):
        raise not_a_layer("does not make its results")
    own = set(map(id, held.under(path).values()))
    read = {name for step in steps for name in values_read(step.expr)} - made - set(record.arguments.values())
    if any(id(held.record(name)) not in own for name in read if name[0] != "n"):
        raise not_a_layer("reads a tensor that is not in its state dict")


def by_port(ports: Sequence[Port], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    names = {name: port.name for port in ports for name in (port.name, *port.also)}
    found = {names.get(name) or names.get(_PORTS.get(name, ""), ""): each for name, each in tensors.items()}
    if "" in found or not found or any(not port.optional and port.name not in found for port in ports):
        raise not_a_layer("is called with other tensors than its ports take")
    if any(found[port.name].type.optional for port in ports if not port.optional):
        raise not_a_layer("is called with a tensor that may be None")
    return {port.name: found[port.name] for port in ports if port.name in found}


def output_size(
    texts: dict[str, str], given: Mapping[str, Operand | float | None], axes: int, binder: Binder
) -> tuple[list[Size], Tensor | None]:
    """Takes `output_size=x.size()` out of the arguments. Gives its spatial sizes, and the tensor that has them."""
    simplify = binder.constraints.simplify
    names = [name for name in texts if re.fullmatch(r"output_size_\d+", name)]
    values = [plain_value(texts[name], binder.limits) if given[name] is None else given[name] for name in names]
    sizes: list[Any] = [each.size if isinstance(each, Number) else each for each in values[-axes:]]
    if not all(isinstance(each, int | Symbolic) for each in sizes):
        raise not_a_layer("is called with an output_size that is no list of sizes")
    for name in names:
        del texts[name]
    sizes = list(map(simplify, sizes))
    read = (each for value in values if isinstance(value, Number) for each in value.operands.values())
    shapes = {each: list(map(simplify, each.type.shape[-axes:])) for each in read if isinstance(each, Tensor)}
    return sizes, next((each for each, shape in shapes.items() if shape == sizes), None)


def result_ports(ports: Sequence[str], results: Iterable[str]) -> list[str]:
    """A result that nothing reads is not in the trace, so each is known by its name."""
    positions = [_RESULTS.get(name, len(ports)) for name in results]
    if max(positions) >= len(ports) or len(set(positions)) < len(positions):
        raise not_a_layer("gives other results than the layer")
    return [ports[position] for position in positions]


def flags_of(kind: type[Builtin]) -> set[str]:
    """The params that torch takes at each call."""
    return {*kind.call_params, *(use.is_causal for use in getattr(kind, "uses", ()))}


def call_params(kind: type[Builtin], options: dict[str, Any], inputs: dict[str, Tensor]) -> dict[str, Any]:
    """The params for the arguments that are no tensors. It takes from `inputs` those that the layer does not need."""
    is_attention = "query" in inputs
    has_weights = is_attention and options.pop("need_weights", True)
    # torch's `is_causal` is a hint. It either replaces the mask or is ignored, where ours adds to the mask.
    for use in (_ATTENTION,) if is_attention else getattr(kind, "uses", ()):
        if options.pop(use.is_causal, None) is True and not has_weights and use.padding_mask not in inputs:
            options[use.is_causal] = True
            inputs.pop(use.mask, None)
    if is_attention and inputs.get("value") is inputs.get("key"):
        inputs.pop("value", None)
        if inputs.get("key") is inputs["query"]:
            del inputs["key"]
    if unknown := [name for name, value in options.items() if value is not None and name not in flags_of(kind)]:
        raise not_a_layer(f"is called with {unknown[0]}")
    return {name: value for name, value in options.items() if value is not None}
