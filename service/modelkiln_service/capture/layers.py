"""Finds the catalog layer that a call of a torch.nn module is, and checks that it holds the same tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.program import Layer
from modelkiln_service.capture.trace import ModuleRecord, TensorRecord
from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import InferContext
from modelkiln_service.diagnostics import Code, Problem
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
_PORTS = {"hx": "h_0", "hx_0": "h_0", "hx_1": "c_0"}
_WITHOUT_EFFECT = frozenset(["need_weights"])
# The params that a module keeps no attribute for. A flag is true if the module has one of the tensors.
_FLAGS = {"bias": ("bias", "in_proj_bias", "bias_ih", "bias_ih_l0"), "add_bias_kv": ("bias_k",)}
_OURS_ALONE = frozenset(["weight_norm", "weight_norm_dim", "inplace"])


def catalog_layer(
    module: ModuleRecord,
    held: Mapping[str, TensorRecord],
    tensors: Mapping[str, TensorType],
    options: Mapping[str, Any],
    result_count: int,
    binder: Binder,
) -> tuple[Layer, list[str], dict[str, TensorType]]:
    """The layer, the port of each of `tensors`, and its results. Raises `Problem` if the catalog has none that is it."""
    kind = LAYERS.get(module.layer or "")
    if kind is None or not issubclass(kind, Builtin):
        raise _unsuited("is in no catalog")
    params = {
        name: _param(name, module, held) for name in kind.model_fields if name not in {*_OURS_ALONE, *kind.call_params}
    }
    for name, value in options.items():
        if name in kind.call_params:
            params[name] = value
        elif value is not None and name not in _WITHOUT_EFFECT:
            raise _unsuited(f"is called with {name}")
    names = {name: port.name for port in kind.input_ports for name in (port.name, *port.also)}
    ports = [names.get(_PORTS.get(name, name)) or names.get(name, "") for name in tensors]
    if "" in ports or any(not port.optional and port.name not in ports for port in kind.input_ports):
        raise _unsuited("is called with other tensors than the layer takes")
    inputs = dict(zip(ports, tensors.values(), strict=True))
    wanted = frozenset(kind.output_ports[:result_count])
    context = InferContext(binder.constraints, binder.dtype, inputs, {}, wanted)
    component = kind.configure(params)
    outputs = list(component.infer(context).items())[:result_count]
    component = component.model_copy(update=context.filled)
    expected = {weight.name: (list(weight.shape), weight.dtype or binder.dtype) for weight in component.weights()}
    if expected != {name: (each.shape, each.dtype) for name, each in held.items()} or len(outputs) < result_count:
        raise _unsuited("holds other tensors than the layer")
    params = {name: value for name, value in params.items() if not _follows_from(name, value, inputs[ports[0]])}
    return Layer(component, params), ports, dict(outputs)


def _param(name: str, module: ModuleRecord, held: Mapping[str, TensorRecord]) -> Any:
    if name in _FLAGS:
        # A norm with no weights has no bias either, whatever it was told.
        return any(tensor in held for tensor in _FLAGS[name]) or (
            name == "bias" and not any("weight" in key for key in held)
        )
    if name not in module.attributes:
        raise _unsuited(f"does not say its {name}")
    value = module.attributes[name]
    is_window = name in ("kernel_size", "stride", "padding", "dilation", "output_padding") and isinstance(value, list)
    return value[0] if is_window and value and value.count(value[0]) == len(value) else value


def _follows_from(name: str, value: Any, tensor: TensorType) -> bool:
    """Where the axis is a symbol, the param is what fixes it."""
    if name == "normalized_shape":
        return bool(value == list(tensor.shape[-1:]))
    return name in _FROM_THE_INPUT and tensor.rank > 0 and tensor.shape[_FROM_THE_INPUT[name] % tensor.rank] == value


def _unsuited(reason: str) -> Problem:
    return Problem(Code.NOT_CAPTURABLE, reason)
