"""For each function, formulas that use it, and the tensors and arguments to try them with.

A `{hole}` is drawn from its pool, and the first value of every pool makes a valid formula. The tensors are `x`; `y` and
`z`, which are nearly like it; a mask `m` and indices `i`, likewise; a vector of indices `j`; and edges `e`.
"""

import re

import torch

from tests.formulas import families

POOLS = {
    "dim": ["-1", "0", "1", "2", "-2", "-3", "4"],
    "dims": ["-1", "0", "[0, 1]", "[-1, 0]", "[1]", "None", "[0, 0]", "5"],
    "flag": ["False", "True"],
    "count": ["2", "1", "3", "4", "size(x, 0)", "0", "-1"],
    "step": ["1", "2", "3", "[2]", "0"],
    "small": ["1", "0", "2", "-1", "-2", "5"],
    "number": ["2", "0.5", "-3", "1.0", "0", "size(x, 0)", "1 / size(x, -1)", "True", "1e6", "-inf", "training"],
    "positive": ["0.5", "2", "1.0"],
    "operand": ["y", "y", "{number}", "sum(y)"],
    "dtype": ["float32", "float64", "int64", "bfloat16", "bool", "int32"],
    "typed": ["", "", ", dtype={dtype}"],
    "shape": ["[size(x, 0), 3]", "[2, 3]", "{count}, {count}", "[]", "size(x)"],
    "target": ["[size(x, 0), -1]", "-1", "2, -1", "[-1, {count}]", "size(y)", "[{count}, {count}, -1]", "[-1, -1]"],
    "bound": ["", "1", "-1", "2", "-3", "9", "size(x, 0)", "-size(x, -1)", "size(x, 0) // 2"],
    "key": ["{bound}:{bound}", "{small}", "None", ":", "{bound}:{bound}:{count}", "j", "j[:, None]", "[0, -1]"],
    "mode": ["'nearest'", "'linear'", "'bilinear'", "'bicubic'", "'area'", "'nearest-exact'", "'cubic'"],
    "padding": ["'constant'", "'reflect'", "'replicate'", "'circular'"],
    "reduction": ["'sum'", "'mean'", "'amax'", "'amin'", "'prod'", "'most'"],
    "equation": [
        *("'...i,...i->...'", "'bij,bkj->bik'", "'ij,kj'", "'i,j->ji'", "'...ij,...kj'", "'bij,bij->'"),
        *("'ii,ij->j'", "'a...,a...->...a'", "'ij,ij->k'", "'abcd,abed->abce'"),
    ],
    **families.gathered("POOLS"),
}

_UNARY = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf erfc sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh sinc sigmoid abs sign square floor ceil round trunc isnan isinf isfinite logical_not neg relu relu6 silu
    mish selu logsigmoid hardsigmoid hardswish softsign tanhshrink float double half bfloat16 int long bool detach clone
    contiguous erfinv lgamma digamma frac
"""
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "true_divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "pow": "**",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}

# `@f` stands for each of the names in turn.
_TABLE = {
    _UNARY: ["@f(x)"],
    "neg": ["-x"],
    "bitwise_not": ["~m", "@f(x)"],
    **{name: [f"x {sign} ({{operand}})", f"({{number}}) {sign} x", "@f(x, y)"] for name, sign in _OPERATORS.items()},
    **{
        name: [f"m {sign} (x > 0)", f"i {sign} {{small}}", f"True {sign} m", "@f(x, y)"]
        for name, sign in _BITWISE.items()
    },
    "add sub": ["@f(x, y, alpha={positive})"],
    "div": ["@f(x, {operand})", "@f(x, {operand}, rounding_mode='floor')", "@f(x, {operand}, rounding_mode='trunc')"],
    "maximum minimum atan2 xlogy hypot logical_and logical_or logical_xor logaddexp type_as to max min": ["@f(x, y)"],
    "where": ["@f(m, x, {operand})", "@f(m, {number}, {operand})", "@f(x, y, z)"],
    "clamp clip": ["@f(x, {number}, {number})", "@f(x, max={number})", "@f(x, y, z)", "@f(x, min=y)", "@f(x)"],
    "clamp_min clamp_max": ["@f(x, {number})"],
    "fmod": ["@f(x, {operand})"],
    "threshold": ["@f(x, {positive}, {small})"],
    "prelu": ["@f(x, flatten(y)[:1])", "@f(x, y[0, :, 0])", "@f(x, y)"],
    "dot": ["@f(flatten(x), flatten(y))", "@f(x, y)"],
    "bernoulli": ["@f(sigmoid(x))"],
    "gumbel_softmax": ["@f(x, {positive}, {flag}, dim={dim})"],
    "lerp": ["@f(x, y, {positive})", "@f(x, y, z)"],
    "logit": ["@f(x)", "@f(x, 0.1)"],
    "nan_to_num": ["@f(log(x))", "@f(x / 0, {positive}, {positive}, neginf=-1)"],
    "gelu": ["@f(x)", "@f(x, approximate='tanh')", "@f(x, approximate='fast')"],
    "leaky_relu elu celu softplus softshrink hardshrink": ["@f(x)", "@f(x, {positive})"],
    "hardtanh": ["@f(x)", "@f(x, {small}, {positive})"],
    "glu": ["@f(x)", "@f(x, {dim})"],
    "softmax log_softmax cumsum cumprod": ["@f(x, {dim}{typed})"],
    "logcumsumexp unsqueeze softmin": ["@f(x, {dim})"],
    "to": ["@f(x, {dtype})"],
    "sum mean": ["@f(x, {dims}, {flag}{typed})", "@f(x)"],
    "prod": ["@f(x, {dim}, {flag}{typed})", "@f(x)"],
    "var std": ["@f(x, {dims}, unbiased={flag}, keepdim={flag})", "@f(x, {dim}, correction=0)", "@f(x)"],
    "amax amin any all logsumexp": ["@f(x, {dims}, keepdim={flag})"],
    "max min": ["@f(x)", "@f(x, {dim}, {flag})[{small}]"],
    "argmax argmin": ["@f(x, {dim}, {flag})", "@f(x, keepdim={flag})"],
    "norm": ["@f(x)", "@f(x, {positive}, {dims}, {flag})"],
    "topk": ["@f(x, {count}, {dim}, {flag})[0]", "@f(x, 1)[1]"],
    "sort": ["@f(x, {dim}, {flag})[0]", "@f(x)[1]"],
    "argsort": ["@f(x, {dim}, {flag})"],
    "size": ["x * @f(x, {dim})", "zeros(@f(x)[1:])", "x / sqrt(@f(x, 0)) + log(@f(x, -1))", "x * @f(x, 0) ** 2"],
    "len numel dim": ["x * @f(x)"],
    "reshape view": ["@f(x, {target})"],
    "reshape_as view_as expand_as": ["@f(y, x)"],
    "flatten": ["@f(x, 1)", "@f(x, {dim}, {dim})", "@f(x)"],
    "unflatten": ["@f(x, {dim}, [{count}, -1])", "@f(x, {dim}, [2, 2])"],
    "squeeze": ["@f(x[:, None], {dims})", "@f(x, {dim})", "@f(x)"],
    "transpose swapaxes movedim": ["@f(x, 0, {dim})", "@f(x, {dim}, {dim})"],
    "t": ["@f(x[0])", "@f(x)"],
    "permute": ["@f(x, 2, 0, 1)", "@f(x, [{dim}, {dim}])", "@f(x, [{dim}, {dim}, {dim}])"],
    "expand broadcast_to": ["@f(x[:1], [{count}, -1, -1])", "@f(y, size(x))", "@f(x[0, 0], [{count}] + [-1])"],
    "repeat tile": ["@f(x, {count}, 1, {count})", "@f(x, [{count}, {count}])"],
    "repeat_interleave": ["@f(x, {count}, {dim})", "@f(x, {count})"],
    "flip": ["@f(x, [{dim}])", "@f(x, [{dim}, {dim}])"],
    "roll": ["@f(x, {small}, {dim})", "@f(x, [1, {count}], [{dim}, {dim}])", "@f(x, {small})", "@f(x, [1, 1], 0)"],
    "narrow": ["@f(x, {dim}, {small}, {count})"],
    "select": ["@f(x, {dim}, {small})"],
    "unfold": ["@f(x, {dim}, 2, {small})", "@f(x, {dim}, 3, 2)"],
    "diagonal": ["@f(x)", "@f(x, {small}, {dim}, {dim})"],
    "cat concat stack": ["@f([x, y], {dim})", "@f((x, y, z))", "@f(chunk(x, 2, {dim})[::-1], 0)"],
    "split": ["@f(x, [1, size(x, -1) - 1], {dim})[{small}]", "@f(x, {count}, {dim})[-1]"],
    "chunk": ["@f(x, 2, {dim})[-1]", "@f(x, 3, {dim})[{small}]"],
    "unbind": ["@f(stack([x, y], -1), {dim})[{small}]", "stack(@f(x, {dim}), {dim})"],
    "zeros ones rand randn": ["@f({shape}{typed})"],
    "full": ["@f([size(x, 0), {count}], {number}{typed})"],
    "zeros_like ones_like rand_like randn_like": ["@f(x{typed})"],
    "full_like": ["@f(x, {number}{typed})"],
    "new_zeros new_ones": ["@f(x, {shape})"],
    "arange": ["@f(size(x, 0){typed})", "@f({small}, {count}, {small}{typed})", "@f(0, {count}, {positive})"],
    "linspace": ["@f({small}, {positive}, {count})"],
    "eye": ["@f(size(x, 0))", "@f({count}, {count}{typed})"],
    "tensor": [
        "@f([1, {positive}]{typed})",
        "@f([[1], [{small}]])",
        "@f({positive})",
        "@f([True, False])",
        "@f([[1], 2])",
    ],
    "masked_fill": ["@f(x, m, {number})", "@f(x, y, 0)", "@f(x, m, amax(y))"],
    "new_full": ["@f(x, [size(x, 0), {count}], {number})"],
    "meshgrid": ["@f(x[0, :, 0], y[0, 0], indexing='xy')[{small}]", "stack(@f([flatten(x), y, z[0, 0]]))"],
    "diag": ["@f(x[0, 0])", "@f(x[0])", "@f(x)"],
    "diag_embed": ["@f(x)"],
    "diff": ["@f(x, {small}, {dim})"],
    "cdist": ["@f(x, y[:1] + 1)", "@f(x, y[0] * 3, {positive})"],
    "conv1d": [
        "@f(x, ones_like(y[:1, :, :1]) * x[0, 0, 0], padding={small})",
        "@f(x, y, z[:, 0, 0], {step}, {small}, {step})",
        "@f(x, y[0, :, None], groups={count})",
    ],
    "conv2d": [
        "@f(x[:, None], y[:1, None, :1, :3], padding=[{small}, 1])",
        "@f(x, y[None], None, [1, {step}], {small})",
    ],
    "conv3d": [
        "@f(x[:, None, None], y[:1, None, None, :1, :3], padding={small})",
        "@f(x[None], y[None, None], stride={step})",
    ],
    "avg_pool1d max_pool1d avg_pool2d max_pool2d": ["@f(x, 3, {step}, {small})", "@f(x, {step})", "@f(x, [2, {step}])"],
    "tril triu": ["@f(x)", "@f(x, {small})"],
    "one_hot": ["@f(i, 7)", "@f(j, size(x, 0))", "@f(float(i), 7)"],
    "embedding": ["@f(i, flatten(x, 1))", "@f(i, flatten(x, 1), {small})", "@f(j, x)"],
    "index_select": ["@f(x, {dim}, j)", "@f(x, {dim}, i)"],
    "index_add": ["@f(x, -1, j, index_select(y, -1, j))", "@f(x, {dim}, j, y[:3], alpha=2)"],
    "gather": ["@f(x, {dim}, i)"],
    "scatter": ["@f(x, {dim}, i[..., :1], {small})", "@f(x, -1, i[..., :1], y)"],
    "scatter_add": ["@f(x, {dim}, i, y)"],
    "scatter_reduce": ["@f(x, {dim}, i, y, {reduction}, include_self={flag})"],
    "matmul": ["x @ transpose(y, -1, -2)", "@f(x, y)", "x @ y[0]", "x[0] @ transpose(y, 0, -1)"],
    "mm": ["@f(x[0], t(y[0]))", "@f(x, y)"],
    "bmm": ["@f(x, transpose(y, 1, 2))"],
    "outer": ["@f(flatten(x), flatten(y))", "@f(x, y)"],
    "linear": ["@f(x, y[:, -1, :])", "@f(x, y[0, :, :], z[0, :, 0])"],
    "einsum": ["@f({equation}, x, y)", "@f('...i,...i,...j->...j', [x, y, z])", "@f('...i->i...', x)"],
    "dropout": ["@f(x, 0.5, training)", "@f(x, p={small}, training={flag})"],
    "normalize": ["@f(x)", "@f(x, {positive}, {dim})"],
    "cosine_similarity": ["@f(x, y, {dim})"],
    "layer_norm rms_norm": ["@f(x, size(x)[-1:])", "@f(x, size(y)[1:], z[0], eps=1)"],
    "pad": [
        "@f(x, [{small}, {small}], {padding})",
        "@f(x, [{small}, {count}, {small}, 0], mode={padding})",
        "@f(x, [1, 0], value={small})",
        "@f(x, [1])",
    ],
    "interpolate": [
        "@f(x, scale_factor={positive}, mode={mode})",
        "@f(x, {count}, mode={mode})",
        "@f(x, [{count}, 3], mode={mode}, align_corners={flag})",
        "@f(x, scale_factor=[1.5, 2], mode={mode}, antialias={flag})",
    ],
    "pixel_shuffle": ["@f(transpose(x, 0, -1), 2)", "@f(x, {small})"],
    "pixel_unshuffle": ["@f(x, 2)", "@f(x, {small})"],
    "rope": ["@f(x, 100)", "@f(x)"],
    "scaled_dot_product_attention": [
        "@f(x[None], y[None], z[None], is_causal={flag}, scale={positive})",
        "@f(x, y, z, is_causal={flag})",
        "@f(x, y, z, m[..., :1] | (arange(size(y, -2)) == 0), is_causal={flag})",
        "@f(x, y, y, attn_mask=z[..., :1], is_causal={flag})",
        "@f(x, y[..., :2, :, :], z[..., :2, :, :], enable_gqa={flag})",
    ],
    "with_self_loops": ["@f(e, size(x, 0))"],
    "segment_softmax": ["@f(x, flatten(i)[:size(x, 0)], 7)", "@f(x, j, 7)"],
    "[]": ["x[{key}]", "x[{key}, {key}]", "x[{key}, ..., {key}]", "x[{key}, {key}, {key}]", "x[..., i]"],
}

TEMPLATES = {}
for _names, _templates in [*_TABLE.items(), *families.gathered("TABLE").items()]:
    for _name in _names.split():
        spelled = (template.replace("@f", _name) for template in _templates)
        TEMPLATES.setdefault(_name, []).extend(spelled)

HOLE = re.compile(r"\{(\w+)\}")
_DTYPES = (
    [torch.float32] * 5 + [torch.int64] * 2 + [torch.bool, torch.bfloat16, torch.float64, torch.int32, torch.uint8]
)
_SIZES = [4, 2, 3, 1, 6]


def fill(template, choose):
    return HOLE.sub(lambda hole: fill(choose(POOLS[hole[1]]), choose), template)


def tensors_like(shapes, dtypes):
    """By name, from the shapes of x, y, z, m and i, and the dtypes of the first three."""
    generator = torch.Generator().manual_seed(0)
    smallest = min((size for shape in shapes[:3] for size in shape), default=1)

    def values(shape, dtype):
        drawn = torch.randn(shape, generator=generator)
        if dtype is torch.bool or dtype.is_floating_point:
            return drawn > 0 if dtype is torch.bool else drawn.to(dtype)
        return (drawn.abs() * 2 + 1).to(dtype)

    tensors = dict(zip("xyzm", map(values, shapes, [*dtypes, torch.bool]), strict=False))
    for name, shape in {"i": shapes[4], "j": [3], "e": [2, 5]}.items():
        tensors[name] = torch.randint(smallest, shape, generator=generator)
    return tensors


def draw_case(name, dice):
    """A formula, and the tensors that it names. Its holes often get their first values, which are valid."""
    text = fill(dice.choice(TEMPLATES[name]), lambda pool: pool[0] if dice.random() < 0.25 else dice.choice(pool))
    shape = dice.choices(_SIZES, k=dice.choice([3, 3, 4, 2, 1, 0]))
    dtype = dice.choice(_DTYPES)
    shapes, dtypes = [shape], [dtype]
    for other in "yzmi":
        change = dice.choice([None] * 4 + ["size", "rank", "dtype"]) if re.search(rf"\b{other}\b", text) else None
        shapes.append(shape[1:] if change == "rank" else list(shape))
        if change == "size" and shape:
            shapes[-1][dice.randrange(len(shape))] = dice.choice(_SIZES)
        dtypes.append(dice.choice(_DTYPES) if change == "dtype" else dtype)
    tensors = tensors_like(shapes, dtypes[:3])
    return text, {key: tensor for key, tensor in tensors.items() if key == "x" or re.search(rf"\b{key}\b", text)}
