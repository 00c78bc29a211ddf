"""torch's functions that no formula stands for, but a catalog layer with no tensors does."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any

from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.layer_calls import by_port, not_a_layer
from modelkiln_service.capture.layers import infer_layer
from modelkiln_service.capture.program import Layer, Operand, Tensor
from modelkiln_service.capture.step_text import plain_value
from modelkiln_service.catalog import LAYERS
from modelkiln_service.shapes import TensorType

_WITH_INDICES = "_with_indices"
_IRREGULAR = {"kl_div": "KLDivLoss", "binary_cross_entropy": "BCELoss"}
_REGULAR = re.compile(r"\w+_loss|\w*max_(un)?pool\dd|\w*alpha_dropout|rrelu")
_BY_FUNCTION = {name.lower(): name for name in LAYERS}


def functional_layer(
    call: ast.expr, operands: Mapping[str, Operand], binder: Binder
) -> tuple[Layer, dict[str, Tensor], Mapping[str, TensorType]]:
    """The layer, and its inputs and results by port. Raises `Problem` if there is none."""
    match call:
        case ast.Call(ast.Attribute(ast.Name("F"), written), arguments, keywords):
            function = written.removesuffix(_WITH_INDICES)
        case _:
            raise not_a_layer("is no function of torch's")
    name = _BY_FUNCTION.get(function.replace("_", "")) if _REGULAR.fullmatch(function) else _IRREGULAR.get(function)
    if name is None:
        raise not_a_layer("is no layer")
    kind = LAYERS[name]
    # As in torch, its tensors come first, and then its params in their order.
    names = [*(port.name for port in kind.input_ports if not port.optional), *kind.model_fields]
    given = dict(zip(names, map(ast.unparse, arguments), strict=False))
    given |= {each.arg or "": ast.unparse(each.value) for each in keywords}
    if kind.is_random and "pool" not in function and given.pop("training", "") != "training":
        raise not_a_layer("does not follow train() and eval()")
    tensors = {name: each for name, text in given.items() if isinstance(each := operands.get(text), Tensor)}
    values = {name: plain_value(text, binder.limits) for name, text in given.items() if name not in tensors}
    params: dict[str, Any] = {name: each for name, each in values.items() if each is not None}
    if written != function:
        params["return_indices"] = True
    inputs = by_port(kind.input_ports, tensors)
    component, outputs = infer_layer(kind.configure(params), inputs, (), {}, binder)
    return Layer(kind, component, params, kind.output_ports[0]), inputs, outputs
