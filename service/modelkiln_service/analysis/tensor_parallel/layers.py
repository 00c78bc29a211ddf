"""Placements of built-in layers that no style splits: each follows the rule of the function that it computes."""

from collections.abc import Mapping

from modelkiln_service.analysis.tensor_parallel import rules
from modelkiln_service.analysis.tensor_parallel.placement import Call, Counts, Shard, Value, wrong
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.plan.model import Layer

_ACTIVATIONS = (
    "Identity ReLU ReLU6 Threshold Hardtanh LeakyReLU ELU CELU SELU GELU SiLU Mish Sigmoid LogSigmoid Hardsigmoid "
    "Hardswish Tanh Tanhshrink Hardshrink Softshrink Softplus Softsign"
)
_NAMED_ALIKE = "Softmax Softmin GLU Dropout Stack Flatten Unflatten Reshape View Permute Transpose Unsqueeze Concat"

FUNCTION_OF = {
    **dict.fromkeys([*_ACTIVATIONS.split(), "Add", "Subtract", "Multiply", "Divide"], "add"),
    **{name: name.lower() for name in _NAMED_ALIKE.split()},
    "LogSoftmax": "log_softmax",
    "LayerNorm": "layer_norm",
    "RMSNorm": "rms_norm",
}
_ARGUMENT_NAMES = {"unflattened_size": "sizes"}


def builtin_name(layer: Layer) -> str:
    """Empty for a plugin, whatever it is called."""
    return layer.component.type_name().removeprefix("Lazy") if isinstance(layer.component, Builtin) else ""


def is_plain(layer: Layer) -> bool:
    """Whether a Linear or an Embedding has none of the options that look across its weight or its gradient."""
    options = ("weight_norm", "max_norm", "sparse", "scale_grad_by_freq")
    return all(getattr(layer.component, option, None) in (None, False) for option in options)


def place_layer(layer: Layer, inputs: Mapping[str, Value], counts: Counts) -> Shard | None:
    """The placement of the output of a layer that is given a shard."""
    name, shard = builtin_name(layer), next(value for value in inputs.values() if value.shard)
    result = next(iter(layer.outputs.values()))
    if name == "Linear" and is_plain(layer) and shard.shard:
        if shard.shard.axis == result.rank - 1:
            raise wrong(f"is whole, and {shard.name} has only this rank's features", "give it the style `rows`")
        return shard.shard
    if name not in FUNCTION_OF:
        raise wrong(f"is not known to be right on a shard, and {shard.name} is one")
    params = {_ARGUMENT_NAMES.get(param, param): value for param, value in layer.component}
    return rules.place(Call(FUNCTION_OF[name], {**inputs, **params}, result, counts))
