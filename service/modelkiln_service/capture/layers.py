"""Finds the catalog layer that a call of a torch.nn module is, and checks that it holds the same tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.syntax import PLUGIN_LAYER
from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.layer_calls import (
    by_port,
    call_params,
    check_self_contained,
    flags_of,
    not_a_layer,
    output_size,
    result_ports,
)
from modelkiln_service.capture.program import Call, Layer, Operand, Tensor
from modelkiln_service.capture.step_text import plain_value
from modelkiln_service.capture.trace import CallRecord, ModuleRecord, TensorRecord
from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.shapes import TensorType

_FROM_THE_INPUT = {
    "in_features": -1,
    "embed_dim": -1,
    "input_size": -1,
    "in_channels": 1,
    "num_features": 1,
    "num_channels": 1,
}
"""The params that may be left out, each with the axis that gives it."""
# The params that a module keeps no attribute for. A flag is true if the module has one of the tensors.
_FLAGS = {"bias": ("bias", "in_proj_bias", "bias_ih", "bias_ih_l0"), "add_bias_kv": ("bias_k",)}
_OPTIONAL_ATTRIBUTES = frozenset(["weight_norm", "weight_norm_dim"])
"""Params that are at their defaults unless the module has them."""
_ATTRIBUTES = {"p": "norm"}
"""Where torch keeps a param under another name."""


def layer_of(
    record: CallRecord, call: Call, given: Mapping[str, Operand | float | None], held: HeldTensors, binder: Binder
) -> tuple[Layer, dict[str, Tensor], dict[str, TensorType]]:
    """The layer, and its inputs and recorded results by port. Raises `Problem` if there is none."""
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    if call.module.layer == PLUGIN_LAYER:
        return _plugin(record, call, tensors, held, binder)
    kind, own = LAYERS.get(call.module.layer or ""), held.under(call.path)
    if kind is None or not issubclass(kind, Builtin):
        raise not_a_layer("is in no catalog")
    check_self_contained(record, call.path, held)
    said = call.module.attributes.keys()
    if any(name in said and name not in kind.model_fields for name in _OPTIONAL_ATTRIBUTES):
        raise not_a_layer("has weight norm")
    skipped = {"inplace", *flags_of(kind), *(_OPTIONAL_ATTRIBUTES - said)}
    params = {name: _param(name, call.module, own) for name in kind.model_fields if name not in skipped}
    texts = {name: text for name, text in record.arguments.items() if name not in tensors}
    sizes, lender = output_size(texts, given, kind.axes, binder)
    options = {name: plain_value(text, binder.limits) for name, text in texts.items()}
    inputs = by_port(kind.input_ports, tensors | ({"output_size": lender} if lender else {}))
    params |= call_params(kind, options, inputs)
    if params.get("is_causal") and (params.get("add_bias_kv") or params.get("add_zero_attn")):
        raise not_a_layer("hides its extra keys")
    ports = result_ports(kind.output_ports, record.returns)
    component, outputs = infer_layer(kind.configure(params), inputs, ports, own, binder)
    if sizes and list(map(binder.constraints.simplify, outputs[kind.output_ports[0]].shape[-kind.axes :])) != sizes:
        raise not_a_layer("is called with an output_size that no tensor has")
    first = next(iter(inputs.values())).type
    params = {name: value for name, value in params.items() if not _follows_from(name, value, first)}
    params |= {name: None for name in ("kdim", "vdim") if name in params and not getattr(component, name)}
    return Layer(kind, component, params, kind.output_ports[0]), inputs, _picked(outputs, ports)


def _plugin(
    record: CallRecord, call: Call, tensors: Mapping[str, Tensor], held: HeldTensors, binder: Binder
) -> tuple[Layer, dict[str, Tensor], dict[str, TensorType]]:
    """Its types come from a probe, as those of any plugin do."""
    found = binder.registry and binder.registry.find(PLUGIN_LAYER)
    if not found or not isinstance(kind := found.definition, type):
        raise not_a_layer("needs a server")
    check_self_contained(record, call.path, held)
    params = {name: value for name in kind.param_names() if (value := call.module.attributes.get(name))}
    component = kind.configure(params)
    inputs = by_port(component.ports(), tensors)
    component, outputs = infer_layer(component, inputs, (), held.under(call.path), binder)
    first = next(iter(outputs))
    ports = [first if name in ("output", "output_0") and name not in outputs else name for name in record.returns]
    return Layer(kind, component, params, first), inputs, _picked(outputs, ports)


def infer_layer(
    component: Component,
    inputs: Mapping[str, Tensor],
    wanted: Sequence[str],
    own: Mapping[str, TensorRecord],
    binder: Binder,
) -> tuple[Component, Mapping[str, TensorType]]:
    """The component with its inferred params filled in, and its output types. Its weights must match `own`."""
    types = {port: each.type for port, each in inputs.items()}
    context = InferContext(binder.constraints, binder.dtype, types, {}, frozenset(wanted))
    outputs = component.infer(context)
    component = component.model_copy(update=context.filled)
    ours = {
        name: (list(each.shape), each.dtype or binder.dtype, each.trainable)
        for each in component.weights()
        for name in (each.name, *each.aliases)
        if each.persistent
    }
    theirs = {name: (each.shape, each.dtype, each.kind == "parameter") for name, each in own.items()}
    if unlike := [name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name)]:
        raise not_a_layer(f"differs in its {unlike[0]:.80} from what these arguments build")
    if len(set(map(id, own.values()))) != sum(each.persistent for each in component.weights()):
        raise not_a_layer("has other ties than these arguments give")
    return component, outputs


def _picked(outputs: Mapping[str, TensorType], ports: Sequence[str]) -> dict[str, TensorType]:
    if not outputs.keys() >= set(ports) or len(set(ports)) < len(ports):
        raise not_a_layer(f"gives other results than {', '.join(outputs):.80}")
    return {port: outputs[port] for port in ports}


def _param(name: str, module: ModuleRecord, held: Mapping[str, TensorRecord]) -> Any:
    if name in _FLAGS and name not in module.attributes:
        # A norm with no weights has no bias either, whatever it was told.
        return any(tensor in held for tensor in _FLAGS[name]) or (
            name == "bias" and not any("weight" in key for key in held)
        )
    attribute = name if name in module.attributes else _ATTRIBUTES.get(name)
    if attribute not in module.attributes:
        raise not_a_layer(f"does not say its {name}")
    value = module.attributes[attribute]
    if name == "num_features" and value == 0:  # A lazy norm with no tensors never learns it.
        return None
    is_window = name in ("kernel_size", "stride", "padding", "dilation", "output_padding") and isinstance(value, list)
    return value[0] if is_window and value and value.count(value[0]) == len(value) else value


def _follows_from(name: str, value: Any, tensor: TensorType) -> bool:
    """Where the axis is a symbol, the param is what fixes it."""
    if name == "normalized_shape":
        return bool(value == list(tensor.shape[-1:]))
    return name in _FROM_THE_INPUT and tensor.rank > 0 and tensor.shape[_FROM_THE_INPUT[name] % tensor.rank] == value
