"""Assignment, searching, patches, losses and the limits of dtypes."""

import re

import torch
import torch.nn.functional as F

POOLS = {
    "filling": ["2", "0.5", "sum(y)", "size(x, 0)", "-inf", "True", "sum(y)[None, None, None, None]"],
    "limited": ["model_dtype", "float16", "bfloat16", "float32", "int64"],
    "stride": ["1", "2", "3", "0"],
    "reduced": ["'mean'", "'sum'", "'none'", "'most'"],
}

_CLASSES = "i[:, 0] % size(x, 1)"
_EDGES = "tensor([-1, 0, 0, 0.5, 2])"

TABLE = {
    "assign": [
        "@f(x[{key}], {filling})",
        "@f(x[:, {bound}:{bound}], y[:, :1])",
        "@f(x[..., ::2], y[..., ::2])",
        "@f(x[{small}, ..., None], y[0, ..., None])",
        "@f(x[..., {bound}:], {filling})",
        "@f(x[{key}, {key}], {filling})",
        "@f(x[:, flip(arange(size(x, 1)), [0])], y)",
        "@f(x[arange(size(x, 0)), i[:, 0, 0]], y[:, 0])",
        "@f(x[...], y)",
        "@f(x[m], {filling})",
        "@f(x[m[..., 0]], y[0, 0])",
        "@f(x[:, m[0, :, 0]], {filling})",
        "@f(x[..., m[0, 0]], {filling})",
        "@f(m[:, {small}], True)",
        "@f(x, y)",
    ],
    "masked_scatter": ["@f(x, m, cat([flatten(y), flatten(x)] * 6))", "@f(x, m[..., :1], x * 2)"],
    "finfo_min finfo_max finfo_eps finfo_tiny": [
        "masked_fill(float(x), m, @f({limited}))",
        "float(m) * tensor(@f(model_dtype), dtype=float32)",
        "pad(float(x), [1, 0], value=@f(model_dtype))",
    ],
    "tensor": ["@f([size(x, 0), {number}])", "@f([[size(x, -1)], [{small}]]{typed})", "@f(size(x, 0){typed})"],
    "cummax cummin": ["@f(x, {dim})[0]", "@f(floor(x), {dim})[1]"],
    "searchsorted": [
        f"@f({_EDGES}, x, right={{flag}})",
        "@f(sort(x)[0], cat([x, y], -1), out_int32={flag}, right={flag})",
    ],
    "bucketize": [f"@f(round(x), {_EDGES}, out_int32={{flag}}, right={{flag}})", "@f(x, y)"],
    "histc": ["@f(float(i), 4, 0, 3)", "@f(round(x), {count}, min={small}, max=5.5)"],
    "solve_triangular": [
        "@f(eye(4) * 3 + x[..., :1, :] * y[..., 0, :, None] / 9, transpose(z, -1, -2), upper={flag})",
        "@f(outer(flatten(x)[:2], flatten(y)[:2]), x[..., :2], upper={flag}, left=False, unitriangular=True)",
    ],
    "dropout1d": ["@f(x, {rate}, training)"],
    "dropout2d": ["@f(x[..., None], {rate}, {flag} or training)"],
    "dropout3d": ["@f(x[..., None, None], {rate}, training)"],
    "instance_norm": ["@f(x)", "@f(x, weight=y[0, :, 0], bias=z[0, :, 0], eps={positive})", "@f(x, bias=y[0, :, 0])"],
    "avg_pool3d max_pool3d": [
        "@f(x[None], [1, 1, 3], {step}, [0, 0, {small}])",
        "@f(x[None, None], {step}, ceil_mode={flag})",
    ],
    "avg_pool1d max_pool1d": [
        "@f(x, size(x, -1))",
        "@f(x, size(x, -1), 1, {small})",
        "@f(transpose(x, 1, -1), size(x, 1), stride=2)",
    ],
    "avg_pool2d max_pool2d": ["@f(x[:, None], size(x)[1:])", "@f(x[:, None], [size(x, 1), 1], [size(x, 1), 1])"],
    "im2col": ["@f(x[None], 3, padding={small})", "@f(x, [1, {stride}], {stride}, [0, {small}], {stride})"],
    "fold": [
        "@f(cat([x, x], 1), [1, size(x, -1) + 1], [1, 2])",
        "@f(x[0], 2, 1)",
        "@f(im2col(x[None], 3, 1, 1, 2), size(x)[-2:], 3, 1, 1, 2)",
    ],
    "nll_loss cross_entropy": [
        f"@f(x, {_CLASSES}, reduction={{reduced}})",
        "@f(x[:, 0], i[:, 0, 0], ignore_index={small}, reduction={reduced})",
    ],
    "cross_entropy": [f"@f(x, {_CLASSES}, label_smoothing=0.25)"],
    "sort argsort": ["@f(floor(x), dim={dim}, descending={flag}, stable=True)[0]"],
}


class Place:
    """`assign(x[index], value)` is run as `assign(Place(x)[index], value)`."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getitem__(self, index):
        return self.tensor, index


def with_places(text):
    return re.sub(r"assign\((\w+)\[", r"assign(Place(\1)[", text)


def assign(place, value):
    assert isinstance(place, tuple)
    result = place[0].clone()
    result[place[1]] = value.to(result.dtype) if isinstance(value, torch.Tensor) else value
    return result


ORACLES = {
    "Place": Place,
    "assign": assign,
    "im2col": F.unfold,
    "fold": F.fold,
    "histc": lambda x, *arguments, **options: torch.histc(x.detach(), *arguments, **options),
    "solve_triangular": torch.linalg.solve_triangular,
    "model_dtype": torch.float32,
    **{
        f"finfo_{name}": lambda dtype, name=name: getattr(torch.finfo(dtype), name)
        for name in ("min", "max", "eps", "tiny")
    },
}

NEVER_EMPTY = {
    **dict.fromkeys(("nll_loss", "cross_entropy", "instance_norm"), "there is nothing to take a mean of"),
    **dict.fromkeys(
        ("avg_pool3d", "max_pool3d", "im2col", "fold"), "each axis of x is a spatial one or the channels here"
    ),
}
