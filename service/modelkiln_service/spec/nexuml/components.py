"""The table of NexuML components: each maps to one of our types, to a generated block, or to nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidationError

from modelkiln_service.diagnostics import Code, Origin, suggest
from modelkiln_service.spec.fields import Fields, Mapping, describe
from modelkiln_service.spec.model import Block
from modelkiln_service.spec.nexuml import stacks
from modelkiln_service.spec.nexuml.spectrogram import LMBE

NAMESPACE = "nexuml."

FOR_TRAINING = frozenset(
    {"ClassificationLoss", "RegressionLoss", "ReconstructionLoss"}
    | {"ClassificationMetrics", "MultiLabelMAPMetrics", "decision_rule_pipeline_layer"}
)
KEYS_READ_TOGETHER = {"MergeLayer": None, "AnomalyScore": 2, "VariationalLatent": 1}
"""How many, or None for all. The other components are applied to each key in turn."""
OUTPUT_PORTS = {"VariationalLatent": ("sample", "mean", "log_variance", "kl")}

WRITTEN_AS_BLOCKS: dict[str, type[stacks.BlockComponent]] = {
    "LinearEncoder": stacks.LinearEncoder,
    "LatentClassificationHead": stacks.Head,
    "LatentRegressionHead": stacks.Head,
    "Linear": stacks.LinearStack,
    "Conv1dProjector": stacks.Conv1dProjector,
    "LowRankProjector": stacks.LowRankProjector,
    "LMBE": LMBE,
}

_DEFAULT_STEPS = 3
_ACTIVATIONS = {
    "relu": "ReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "leaky_relu": {"name": "LeakyReLU", "negative_slope": 0.2},
}
_POOLING_TYPES = ("mean", "max", "std", "mean_std", "cls", "multilayer")
_RESNETS = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet34": ([3, 4, 6, 3], False),
    "resnet50": ([3, 4, 6, 3], True),
    "resnet101": ([3, 4, 23, 3], True),
    "resnet152": ([3, 8, 36, 3], True),
}


def _convolutional(params: Mapping, origin: Origin, fields: Fields) -> Mapping:
    params = {name: value for name, value in params.items() if value != []}
    activation = (fields.name(params, "activation", origin) or "relu").lower()
    if activation not in _ACTIVATIONS:
        message = f"NexuML has no activation {activation}, and uses relu in its place; so does this model"
        fields.add(origin.at("activation"), Code.SUSPICIOUS_PARAM, message, hint=suggest(activation, _ACTIVATIONS))
    params["activation"] = _ACTIVATIONS.get(activation, "ReLU")
    steps = len(fields.sequence(params, "channel_schedule", origin)) or _DEFAULT_STEPS
    for name in ("kernel_sizes", "strides"):
        if isinstance(sizes := params.get(name), list) and len(sizes) < steps:
            message = f"{name} needs an entry for each of the {steps} steps of channel_schedule, and has {len(sizes)}"
            fields.add(origin.at(name), Code.INVALID_PARAM, message)
    kernels = fields.sequence(params, "kernel_sizes", origin)
    return {**params, "paddings": _halves(kernels)} if any(isinstance(kernel, list) for kernel in kernels) else params


def _halves(sizes: Any) -> Any:
    """What is not a size stays as it is, for the convolution to refuse."""
    if isinstance(sizes, list):
        return [_halves(size) for size in sizes]
    return sizes // 2 if isinstance(sizes, int | float) else sizes


def _resnet(params: Mapping, origin: Origin, fields: Fields) -> Mapping:
    variant = fields.name(params, "resnet_type", origin) or "resnet18"
    if variant not in _RESNETS:
        fields.wrong(variant, origin.at("resnet_type"), "a ResNet's name", suggest(variant, _RESNETS))
    if pretrained := fields.flag(params, "pretrained", origin, False):
        message = "pretrained weights are not downloaded, so this ResNet starts from the seed"
        fields.add(origin.at("pretrained"), Code.SUSPICIOUS_PARAM, message, hint="load them with --weights")
    depths, bottleneck = _RESNETS.get(variant, ([], False))
    rest = {name: value for name, value in params.items() if name not in ("resnet_type", "pretrained")}
    return {"depths": depths, "bottleneck": bottleneck, "cifar_stem": not pretrained, **rest}


def _one_of(name: str, choices: tuple[str, ...], params: Mapping, origin: Origin, fields: Fields) -> Mapping:
    if name in params and params[name] not in choices:
        fields.wrong(params[name], origin.at(name), f"one of {', '.join(choices)}")
    return params


def _with_defaults(params: Mapping, origin: Origin, fields: Fields, **defaults: Any) -> Mapping:
    return defaults | params


_AS_GIVEN = "VariationalLatent AttentionPool AttentiveStatisticsPool L2Normalize AdditiveNoise LogitsToClass"
_TYPES: dict[str, tuple[str, Callable[[Mapping, Origin, Fields], Mapping]]] = {
    "NnModule": ("NnModule", _with_defaults),
    "MergeLayer": ("Concat", partial(_with_defaults, dim=-2)),
    "AnomalyScore": (f"{NAMESPACE}AnomalyScore", partial(_one_of, "reduction", ("mean", "max"))),
    "TokenPool": (f"{NAMESPACE}TokenPool", partial(_one_of, "pooling_type", _POOLING_TYPES)),
    "ResNet": (f"{NAMESPACE}ResNet", _resnet),
    **{name: (NAMESPACE + name, _convolutional) for name in ("ConvolutionalEncoder", "ConvolutionalDecoder")},
    **{name: (NAMESPACE + name, _with_defaults) for name in _AS_GIVEN.split()},
}


def is_supported(name: str, version: Any, origin: Origin, fields: Fields) -> bool:
    known = [*_TYPES, *WRITTEN_AS_BLOCKS]
    if name not in known:
        hint = suggest(name, [*known, *FOR_TRAINING])
        hint = hint or "write it as a block or register it as a layer, in a spec of our own notation"
        message = f"the NexuML component {name} is unknown here: its code is not part of modelkiln"
        fields.add(origin.at("type"), Code.UNKNOWN_TYPE, message, hint=hint)
    elif version not in ("1", 1, None):
        message = f"the NexuML component {name} is in version {describe(version)}, and this server has version 1"
        fields.add(origin.at("version"), Code.UNKNOWN_VERSION, message)
    return name in known


def translate(name: str, params: Mapping, origin: Origin, fields: Fields) -> tuple[str, Mapping]:
    kind, adapt = _TYPES[name]
    return kind, adapt(params, origin.at("params"), fields)


def _as_nexuml_imports(name: str, params: Mapping, origin: Origin, fields: Fields) -> Mapping:
    """NexuML silently skips a class that it cannot find. Trained weights fit only the model that it builds."""
    for param in ("activation", "normalization"):
        path = params.get(param) if param in WRITTEN_AS_BLOCKS[name].model_fields else None
        if not isinstance(path, str) or "." in path or (name == "LinearEncoder" and path[:1].isupper()):
            continue
        params = {**params, param: "ReLU" if name == "LinearEncoder" else None}
        used = params[param] or "none"
        message = f"NexuML finds no class {path:.80}, and builds {name} with {used}; so does this model"
        fields.add(origin.at(param), Code.SUSPICIOUS_PARAM, message, hint="write a whole path, such as torch.nn.GELU")
    return params


def write_block(name: str, block_name: str, params: Mapping, origin: Origin, fields: Fields) -> Block:
    kind = WRITTEN_AS_BLOCKS[name]
    try:
        definition = kind.model_validate(_as_nexuml_imports(name, params, origin.at("params"), fields))
        for param, reason in definition.conflicts().items():
            message = f"{name} has {getattr(definition, param)} in {param}: {reason}"
            fields.add(origin.at("params", param), Code.INVALID_PARAM, message)
        return definition.block(block_name, origin)
    except ValidationError as error:
        for mistake in error.errors():
            param = str(mistake["loc"][0])
            place = origin.at("params", *mistake["loc"])
            if mistake["type"] == "extra_forbidden":
                hint = suggest(param, kind.model_fields)
                fields.add(place, Code.UNKNOWN_PARAM, f"{name} has no param {param}", hint=hint)
            elif mistake["type"] == "missing":
                fields.add(place, Code.MISSING_PARAM, f"{name} needs the param {param}")
            else:
                reason = mistake["msg"].replace("Input", "it", 1)
                fields.add(place, Code.INVALID_PARAM, f"{name} has {describe(mistake['input'])} in {param}: {reason}")
    return Block(name=block_name)
