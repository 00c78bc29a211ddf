"""An emulation of mlnode's shape validator, for the writer: mlnode builds only what its validator passes.

Its shapes are not torch's: a symbol passes through a convolution unchanged, `ceil_mode` and `proj_size` are ignored,
and so on. Such a bug matters only where a later node is checked against it, so the bugs are reproduced here.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from modelkiln_service.shapes import format_shape
from modelkiln_service.spec.fields import Mapping
from modelkiln_service.spec.mlnode.vocabulary import ANY_SIZE, PORTS

Shape = tuple[Any, ...]

_ELEMENT_WISE = ("Add", "Subtract", "Multiply", "Divide")
_WIDTHS = {
    **dict.fromkeys(("RNN", "GRU", "LSTM", "RNNCell", "GRUCell"), ("input_size", -1)),
    **dict.fromkeys(("BatchNorm", "SyncBatchNorm"), ("num_features", 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), ("in_channels", 1)),
    "Linear": ("in_features", -1),
    "GroupNorm": ("num_channels", 1),
    "MultiheadAttention": ("embed_dim", -1),
}
"""The param that is compared with the input, and the axis."""


class _Rejection(Exception):
    """Its argument is why mlnode refuses a node."""


def rejections(graph: Mapping, input_shape: Shape) -> Iterator[tuple[str, str]]:
    """Each node that mlnode would refuse, with the reason. The nodes must be in running order."""
    incoming = defaultdict(list)
    for edge in graph["edges"]:
        incoming[edge["target"]].append(edge)
    shapes: dict[tuple[str, str | None], Shape] = {}
    for node in graph["nodes"]:
        name, kind, params = node["id"], node["type"], node.get("params", {})
        edges = incoming[name]
        if kind in PORTS and "target_port" in edges[0]:
            edges.sort(key=lambda edge: PORTS[kind].index(edge["target_port"]))
        sources = [(edge["source"], edge.get("source_port")) for edge in edges]
        if not all(source in shapes for source in sources):
            continue
        inputs = [shapes[source] for source in sources] or [input_shape]
        family, rank = (kind[:-2], int(kind[-2])) if kind.endswith(("1d", "2d", "3d")) else (kind, 0)
        try:
            _check(family, params, inputs)
            shapes[name, None] = _result(family, rank, params, inputs)
            for index, port in enumerate(node.get("outputs", ())):
                shapes[name, port] = _piece(params, inputs[0], index)
        except _Rejection as rejection:
            yield name, str(rejection)
        except (LookupError, TypeError):
            yield name, f"mlnode takes its input for {format_shape(inputs[0])}, and fails to work out a shape from that"


def _check(family: str, params: Mapping, inputs: list[Shape]) -> None:
    if family in _ELEMENT_WISE and (other := next((shape for shape in inputs if shape != inputs[0]), None)) is not None:
        operands = f"{format_shape(inputs[0])} and {format_shape(other)}"
        raise _Rejection(f"mlnode does not broadcast, and takes its operands for {operands}")
    demands: list[tuple[Shape, str, int, int]] = []
    if family in _WIDTHS:
        param, axis = _WIDTHS[family]
        demands = [(inputs[0], param, axis, params[param])]
    elif family in ("LayerNorm", "RMSNorm") and len(sizes := params["normalized_shape"]) <= len(inputs[0]):
        demands = [(inputs[0], "normalized_shape", axis, size) for axis, size in enumerate(sizes, -len(sizes))]
    elif family == "Bilinear":
        named = zip(inputs, ("in1_features", "in2_features"), strict=True)
        demands = [(shape, param, -1, params[param]) for shape, param in named]
    elif family.startswith("Transformer"):
        demands = [(shape, "d_model", -1, params["d_model"]) for shape in inputs]
    for shape, param, axis, size in demands:
        if isinstance(shape[axis], int) and shape[axis] != size:
            raise _Rejection(f"mlnode takes its input for {format_shape(shape)}, which does not fit its {param}")


def _result(family: str, rank: int, params: Mapping, inputs: list[Shape]) -> Shape:
    shape = inputs[0]
    match family:
        case "Conv" | "ConvTranspose":
            return shape[0], params["out_channels"], *_windows(family, rank, params, shape)
        case "MaxPool" | "AvgPool":
            as_judged = {"stride": params["kernel_size"], **params, "dilation": 1}
            return shape[0], shape[1], *_windows(family, rank, as_judged, shape)
        case "AdaptiveAvgPool" | "AdaptiveMaxPool":
            return shape[0], shape[1], *_per_axis(params["output_size"], rank)
        case "RNN" | "GRU" | "LSTM":
            return shape[0], shape[1], params["hidden_size"] * (2 if params.get("bidirectional") else 1)
        case "RNNCell" | "GRUCell":
            return shape[0], params["hidden_size"]
        case "Linear" | "Bilinear":
            return *shape[:-1], params["out_features"]
        case "MultiheadAttention":
            return *shape[:-1], params["embed_dim"]
        case "Transformer":
            return inputs[-1]
        case "Embedding" | "EmbeddingBag":
            return *shape, params["embedding_dim"]
        case "PixelShuffle":
            factor = params["upscale_factor"]
            return shape[0], shape[1] // factor**2, shape[2] * factor, shape[3] * factor
        case "PixelUnshuffle":
            factor = params["downscale_factor"]
            return shape[0], shape[1] * factor**2, shape[2] // factor, shape[3] // factor
    return _rearranged(family, params, inputs)


def _rearranged(kind: str, params: Mapping, inputs: list[Shape]) -> Shape:
    sizes = list(inputs[0])
    match kind:
        case "Stack" | "Unsqueeze":
            sizes.insert(params.get("dim", 0) % (len(sizes) + 1), len(inputs))
        case "Concat":
            first, *others = (shape[params.get("dim", -1) % len(sizes)] for shape in inputs)
            known = all(isinstance(size, int) for size in others)
            sizes[params.get("dim", -1)] = sum(others, first if isinstance(first, int) else 0) if known else ANY_SIZE
        case "Flatten":
            start, end = params.get("start_dim", 1), params.get("end_dim", -1)
            stop = end + 1 + (len(sizes) if end < 0 else 0)
            sizes = [*sizes[:start], _product(sizes[start:stop]), *sizes[stop:]]
        case "Reshape" | "View":
            total, rest = _product(sizes), abs(math.prod(params["shape"])) or 1
            free = total // rest if isinstance(total, int) else total
            sizes = [free if size == -1 else size for size in params["shape"]]
        case "Permute":
            sizes = [sizes[axis] for axis in params["dims"]]
        case "Transpose":
            first, second = params.get("dim0", 0), params.get("dim1", 1)
            sizes[first], sizes[second] = sizes[second], sizes[first]
        case "Squeeze" if sizes[params["dim"]] == 1:
            del sizes[params["dim"]]
    return tuple(sizes)


def _piece(params: Mapping, shape: Shape, index: int) -> Shape:
    sizes, axis, sections = list(shape), params.get("dim", 0), params.get("split_size_or_sections", 2)
    if isinstance(sections, list):
        sizes[axis] = sections[index]
    else:
        sizes[axis] = sizes[axis] // sections if isinstance(sizes[axis], int) else ANY_SIZE
    return tuple(sizes)


def _product(sizes: list[Any]) -> int | str:
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else ANY_SIZE


def _per_axis(value: Any, rank: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * rank


def _windows(family: str, rank: int, params: Mapping, shape: Shape) -> Iterator[int | str]:
    defaults = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    for axis in range(rank):
        kernel, stride, padding, dilation, extra = (
            _per_axis(params.get(*pair), rank)[axis] for pair in defaults.items()
        )
        size = shape[axis + 2]
        if not isinstance(size, int):
            yield size
        elif isinstance(padding, str):
            raise _Rejection("mlnode takes padding only as a number, and this kernel needs more of it on one side")
        elif family == "ConvTranspose":
            yield (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1
        else:
            yield (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
