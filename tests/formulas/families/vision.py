"""Transposed convolution, adaptive pooling, normalisation, sampling grids and stochastic depth."""

import torch
import torch.nn.functional as F

POOLS = {
    "pooled": ["3", "1", "[2]", "size(x, -1)", "size(y, -1) + 1", "0", "[2, 2, 2, 2]"],
    "kept": ["2", "None", "1", "5", "size(x, 0)"],
    "sampling": ["'bilinear'", "'nearest'", "'bicubic'", "'linear'"],
    "outside": ["'zeros'", "'border'", "'reflection'", "'reflect'"],
    "corners": ["False", "True", "None"],
    "rate": ["0.5", "0.25", "0", "1", "0.3 if training else 0", "2"],
}

# Copies, since batch_norm writes to them.
_STATISTICS = "detach(y[0, :, 0]) * 2, detach(z[0, :, 0]) ** 2 + 1"

TABLE = {
    "conv_transpose1d": [
        "@f(x, transpose(y[:1, :, :3], 0, 1), stride={step})",
        "@f(x, transpose(y, 0, 1), z[:, 0, 0], {step}, {small}, {small}, dilation={step})",
        "@f(x, y[0, :, None], None, 2, output_padding=1, groups={count})",
    ],
    "conv_transpose2d": [
        "@f(x[:, None], y[:1, None, :1, :3], stride=[{step}, 2], padding=[0, {small}])",
        "@f(x, y[:, None], z[:1, 0, 0], 2, {small}, [{small}, 0])",
        "@f(flatten(x)[None, :, None], flatten(y)[None, None, None], stride={step}, dilation={step})",
    ],
    "conv_transpose3d": [
        "@f(x[:, None, None], y[:1, None, None, :1, :3], stride={step})",
        "@f(x[None], y[None, None], padding=[0, 0, {small}], dilation={step})",
    ],
    "adaptive_avg_pool1d adaptive_max_pool1d": ["@f(x, {pooled})", "@f(x[0], {count})"],
    "adaptive_avg_pool2d adaptive_max_pool2d": ["@f(x, {pooled})", "@f(x[:, None], [{kept}, {kept}])"],
    "adaptive_avg_pool3d adaptive_max_pool3d": ["@f(x[None], {pooled})", "@f(x[None, None], [{kept}, {kept}, 3])"],
    "group_norm": [
        "@f(x, {count})",
        "@f(transpose(x, 1, -1), 2, y[0, 0], z[0, 0], eps={positive})",
        "@f(x, 1, bias=y[0, :, 0])",
        "@f(x, 1, y[0, :, 0])",
    ],
    "batch_norm": [
        "@f(x, None, None)",
        "@f(x, None, None, y[0, :, 0], z[0, :, 0], {flag}, eps={positive})",
        f"@f(x, {_STATISTICS}, momentum={{positive}})",
        f"@f(x, {_STATISTICS}, bias=y[0, :, 0], training={{flag}})",
        f"@f(x, {_STATISTICS}, y[0, :, 0], training=False)",
    ],
    "weight_norm": [
        "@f(x, y[:, :1, :1])",
        "@f(x, y[:1, :1], 2)",
        "@f(x, sum(y, [0, 2], True), {dim})",
        "@f(x, mean(y), None)",
        "@f(x, mean(y), -1)",
        "@f(flatten(x), flatten(y))",
    ],
    "grid_sample": [
        "@f(x[:, None], unflatten(y, -1, [-1, 2]), {sampling}, {outside}, {corners})",
        "@f(stack([x, z], 1), stack([y, z], -1) / 2, padding_mode={outside})",
        "@f(x[None, None], stack([x, y, z], -1)[None], padding_mode={outside}, align_corners={corners})",
        "@f(x[None, None], stack([x, y, z], -1)[None], 'nearest', {outside})",
        "@f(x, y)",
    ],
    "affine_grid": [
        "@f(stack([x, y], 1)[:, :, 0, :3], [size(x, 0), 1, size(x, 1), {count}], {corners})",
        "@f(stack([x, y, z], 1)[:, :, 0], [size(x, 0), 2, {count}, size(x, 1), 3], align_corners={corners})",
        "@f(stack([x, y], 1)[:, :, 0, :3], size(z[:, None]))",
        "@f(reshape(cat([flatten(x)] * 6)[:6], [1, 2, 3]), [1, 1, {count}, {count}], {corners})",
    ],
    "drop_path": ["@f(x, {rate})", "@f(x, {rate}, {flag}, scale_by_keep={flag})", "@f(x)"],
}


def batch_norm(x, running_mean, running_var, weight=None, bias=None, training=True, **options):
    return F.batch_norm(x, running_mean, running_var, weight, bias, training, **options)


def weight_norm(v, g, dim=0):
    """By torch's own parametrization."""
    holder = torch.nn.ParameterDict({"weight": v.detach()})
    parametrization = torch.nn.utils.parametrizations.weight_norm(holder, dim=dim).parametrizations.weight
    assert g.shape == parametrization.original0.shape
    return parametrization[0](g.contiguous(), v.contiguous())


def grid_sample(x, grid, *arguments, **options):
    if x.dtype is torch.bfloat16 and grid.dtype in (torch.bfloat16, torch.float32):
        return F.grid_sample(x.float(), grid.float(), *arguments, **options).to(x.dtype)
    return F.grid_sample(x, grid, *arguments, **options)


def affine_grid(theta, *arguments, **options):
    return F.affine_grid(theta.float() if theta.dtype is torch.bfloat16 else theta, *arguments, **options).to(theta)


def drop_path(x, drop_prob=0.0, training=True, scale_by_keep=True):
    assert x.is_floating_point() and 0 <= drop_prob <= 1
    if not (training and drop_prob):
        return x
    draws = torch.rand(len(x), dtype=torch.promote_types(x.dtype, torch.float32)).tolist()
    scales = [0 if draw < drop_prob else 1 / (1 - drop_prob) if scale_by_keep else 1 for draw in draws]
    return torch.stack([sample * scale for sample, scale in zip(x, scales, strict=True)])


ORACLES = {function.__name__: function for function in (batch_norm, weight_norm, grid_sample, affine_grid, drop_path)}

NEVER_EMPTY = {
    **{f"conv_transpose{n}d": "the weight is made of the same empty tensor here" for n in (1, 2, 3)},
    "affine_grid": "torch takes no size of 0",
    "weight_norm": "an empty slice has no direction",
    **dict.fromkeys(("adaptive_avg_pool3d", "adaptive_max_pool3d"), "each axis of x is a spatial one here"),
}
