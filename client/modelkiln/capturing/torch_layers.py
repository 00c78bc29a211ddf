"""Which torch.nn layer a module is, and with which params, so that the server can put its catalog's in its place."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from modelkiln import torch_compat
from modelkiln.loading.source import is_generated
from modelkiln.syntax import PLUGIN_LAYER

Params = dict[str, Any]

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MAY_BE_OVERRIDDEN = frozenset(["__init__", "__repr__", "extra_repr", "reset_parameters", "train"])
_OPTIONAL_TENSORS = ("weight", "pos_weight")
_FOR_THE_FUSED_PATH = frozenset(["activation_relu_or_gelu", "enable_nested_tensor", "use_nested_tensor", "mask_check"])
_LONGEST_ATTRIBUTE = 64


class NamedLayer(NamedTuple):
    name: str
    params: Params
    """Those that are no plain attributes of the module."""

    @property
    def is_opaque(self) -> bool:
        """Whether what it runs depends on the data, so that only its results' types are recorded."""
        return self.name in (PLUGIN_LAYER, "AdaptiveLogSoftmaxWithLoss")


def torch_layer(module: nn.Module) -> NamedLayer | None:
    """The torch.nn class that a module is, or subclasses with no change to what it computes."""
    if (kind := _torch_class(module)) is None:
        return None
    if parametrize.is_parametrized(module) or "norm_axes" in vars(module):
        params = _weight_norm(module)
    elif kind in _COMPOSITES:
        params = _composite_params(module, kind)
    else:
        params = {name: None for name in _OPTIONAL_TENSORS if getattr(module, name, 0) is None}
    return None if params is None else NamedLayer(kind.__name__, params)


def depends_on_mode(layer: nn.Module) -> bool:
    has_statistics = getattr(layer, "running_mean", None) is not None
    return has_statistics or isinstance(layer, nn.RReLU) or any(vars(layer).get(name) for name in ("p", "dropout"))


def plain_attributes(module: nn.Module) -> Params:
    """A module's numbers, flags, short strings and short lists of numbers: a layer's params are among them."""
    public = {name: each for name, each in vars(module).items() if not name.startswith("_") and name != "training"}
    return {name: list(each) if isinstance(each, tuple) else each for name, each in public.items() if _is_plain(each)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, torch.Size):
        return len(value) <= 8 and all(type(item) in (int, float, type(None)) and _is_plain(item) for item in value)
    if type(value) is str:
        return len(value) <= _LONGEST_ATTRIBUTE
    return value is None or (type(value) in (bool, int, float) and abs(value) < 2**63)


def _torch_class(module: nn.Module) -> type[nn.Module] | None:
    if isinstance(module, _CONTAINERS) or torch_compat.has_hooks(module):
        return None
    classes = parametrize.type_before_parametrizations(module).__mro__
    kind = next(each for each in classes if getattr(nn, each.__name__, None) is each)
    # The subclasses in a generated module are there for TorchScript's sake, and compute what torch's layers do.
    owners = [module, *(each for each in classes[: classes.index(kind)] if not is_generated(each.__module__))]
    changed = {
        name
        for owner in owners
        for name, each in vars(owner).items()
        if isinstance(each, property) or (callable(each) and inspect.isroutine(getattr(kind, name, None)))
    }
    return kind if kind is not nn.Module and changed <= _MAY_BE_OVERRIDDEN else None


def _weight_norm(module: Any) -> Params | None:
    if is_generated(type(module).__module__):
        kept = set(range(module.parametrizations.weight.original1.dim())) - set(module.norm_axes)
        return {"weight_norm": True, "weight_norm_dim": min(kept, default=None)}
    lists = dict(getattr(module, "parametrizations", {}))
    kinds = {name: list(map(type, each)) for name, each in lists.items()}
    if kinds != {"weight": [torch_compat.WeightNorm]}:
        return None
    dim = lists["weight"][0].dim
    return {"weight_norm": True, "weight_norm_dim": None if dim == -1 else dim}


def _composite_params(module: nn.Module, kind: type[nn.Module]) -> Params | None:
    """Its parts may have been changed or replaced, so it is compared with one that is built anew from these params."""
    read, build = _COMPOSITES[kind]
    with suppress(AttributeError, LookupError, TypeError, ValueError, AssertionError, RuntimeError):
        params = read(module)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return params if _parts(build(**params)) == _parts(module) else None
    return None


def _parts(layer: nn.Module) -> list[object]:
    return [
        (
            path,
            type(part) if isinstance(part, _CONTAINERS) and not torch_compat.has_hooks(part) else _torch_class(part),
            {name: each for name, each in plain_attributes(part).items() if name not in _FOR_THE_FUSED_PATH},
            vars(part).get("activation"),
        )
        for path, part in layer.named_modules(remove_duplicate=False)
    ]


def _layer_params(layer: Any) -> Params:
    return {
        "d_model": layer.self_attn.embed_dim,
        "nhead": layer.self_attn.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "activation": {functional.relu: "relu", functional.gelu: "gelu"}[layer.activation],
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": layer.self_attn.batch_first,
        "norm_first": layer.norm_first,
        "bias": layer.linear1.bias is not None,
    }


def _stack_params(stack: Any) -> Params:
    return _layer_params(stack.layers[0]) | {"num_layers": len(stack.layers), "norm": stack.norm is not None}


def _transformer_params(whole: Any) -> Params:
    depths = {"num_encoder_layers": len(whole.encoder.layers), "num_decoder_layers": len(whole.decoder.layers)}
    return _layer_params(whole.encoder.layers[0]) | depths


def _stack_builder(stack: Callable[..., nn.Module], layer: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    def build(num_layers: int, norm: bool, **params: Any) -> nn.Module:
        return stack(layer(**params), num_layers, nn.LayerNorm(params["d_model"]) if norm else None)

    return build


def _adaptive_softmax_params(layer: Any) -> Params:
    names = ("in_features", "n_classes", "div_value", "head_bias")
    return {name: getattr(layer, name) for name in names} | {"cutoffs": layer.cutoffs[:-1]}


# The layers that call others: how to read the params of each, and how to build it from them.
_COMPOSITES: dict[type[nn.Module], tuple[Callable[[Any], Params], Callable[..., nn.Module]]] = {
    nn.TransformerEncoderLayer: (_layer_params, nn.TransformerEncoderLayer),
    nn.TransformerDecoderLayer: (_layer_params, nn.TransformerDecoderLayer),
    nn.TransformerEncoder: (_stack_params, _stack_builder(nn.TransformerEncoder, nn.TransformerEncoderLayer)),
    nn.TransformerDecoder: (_stack_params, _stack_builder(nn.TransformerDecoder, nn.TransformerDecoderLayer)),
    nn.Transformer: (_transformer_params, nn.Transformer),
    nn.AdaptiveLogSoftmaxWithLoss: (_adaptive_softmax_params, nn.AdaptiveLogSoftmaxWithLoss),
}
