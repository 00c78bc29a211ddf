"""Rewrites of steps on complex tensors, which a formula holds as real ones with a last axis of 2."""

import ast
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from modelkiln_service.capture.rewrites.matching import OPERATOR_NAMES, Arguments, Rewrite, TypeOf, is_tensor
from modelkiln_service.capture.rewrites.tidying import without_inert_keywords
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.grammar import quote
from modelkiln_service.shapes import TensorType

_PARTS_DTYPES = {"complex64": "float32", "complex128": "float64"}

_Types: TypeAlias = Sequence[tuple[str, Sequence[int]]]


class Complex(TensorType):
    """A complex tensor's own shape, with the dtype of its parts."""


def _is_complex(*values: object) -> bool:
    return all(isinstance(value, Complex) for value in values)


def _of_complex(a: Arguments) -> bool:
    return _is_complex(a.input)


def _real(name: str, value: object) -> str:
    """A real operand, which is to broadcast over both parts."""
    return "" if _is_complex(value) else f"{name}[..., None]" if is_tensor(value) else name


def _product(a: Arguments) -> str:
    if _is_complex(a.input, a.other):
        return "complex_mul(input, other)"
    return f"{_real('input', a.input) or 'input'} * {_real('other', a.other) or 'other'}"


def _axis(dim: int) -> int:
    return dim - 1 if dim < 0 else dim


def _axes(dims: int | list[int]) -> int | list[int]:
    return [_axis(dim) for dim in dims] if isinstance(dims, list) else _axis(dims)


def _sizes(name: str, last: int) -> Callable[[Arguments], str]:
    return lambda a: f"{name}(input, [{''.join(f'size[{n}], ' for n in range(len(a.size)))}{last}])"


def _transform(a: Arguments) -> str:
    """One of any number of axes is a run of transforms along one. The last axis is the one that has half the bins."""
    kind = a.name.removeprefix("fft_").rstrip("2n")
    if a.name[-1] in "2n":
        count = 2 if a.name[-1] == "2" else a.input.rank if a.s is None else len(a.s)
        dims = range(-count, 0) if a.dim is None else a.dim if isinstance(a.dim, list) else [a.dim]
        axes = [(int(dim), "None" if a.s is None else f"s[{n}]") for n, dim in enumerate(dims)]
    else:
        axes = [(int(a.dim), "n")]
    steps = [(kind.replace("r", ""), *each) for each in axes[:-1]] + [(kind, *axes[-1])]
    if len(steps) > a.input.rank or (kind == "rfft" and _is_complex(a.input)):
        return ""
    text = "input" if kind == "rfft" or _is_complex(a.input) else "stack([input, zeros_like(input)], -1)"
    for name, dim, points in reversed(steps) if kind == "rfft" else steps:
        text = f"{name}({text}, n={points}, dim={dim}, norm=norm)"
    return text


def _both_real(*names: str) -> Callable[[Arguments], bool]:
    return lambda a: not any(_is_complex(getattr(a, name)) for name in names)


_TRANSFORMS = [f"fft_{kind}" for kind in ("fft", "ifft", "rfft", "irfft")]

REWRITES = (
    Rewrite("view_as_complex view_as_real", "input", "input"),
    Rewrite("complex", "real, imag", "stack([real, imag], -1)", when=lambda a: a.real.shape == a.imag.shape),
    Rewrite("polar", "length, angle", "length[..., None] * stack([cos(angle), sin(angle)], -1)"),
    Rewrite("real", "input", "input[..., 0]", when=_of_complex),
    Rewrite("imag", "input", "input[..., 1]", when=_of_complex),
    Rewrite("abs", "input", "magnitude(input)", when=_of_complex),
    Rewrite("conj conj_physical", "input", "stack([input[..., 0], -input[..., 1]], -1)", when=_of_complex),
    Rewrite("contiguous clone resolve_conj", "input", "input", when=_of_complex),
    Rewrite("detach", "input", "detach(input)", when=_of_complex),
    Rewrite("add", "input, other", "input + other", when=lambda a: _is_complex(a.input, a.other)),
    Rewrite("sub", "input, other", "input - other", when=lambda a: _is_complex(a.input, a.other)),
    Rewrite("mul", "input, other", _product),
    Rewrite("div", "input, other", lambda a: f"input / {_real('other', a.other)}", when=_both_real("other")),
    Rewrite("view reshape", "input, *size", _sizes("reshape", 2), when=_of_complex),
    Rewrite("expand", "input, *size", _sizes("expand", 2), when=_of_complex),
    Rewrite("unsqueeze", "input, dim", lambda a: f"unsqueeze(input, {_axis(a.dim)})"),
    Rewrite("transpose", "input, dim0, dim1", lambda a: f"transpose(input, {_axis(a.dim0)}, {_axis(a.dim1)})"),
    Rewrite("permute", "input, *dims", lambda a: f"permute(input, {[*map(_axis, a.dims), -1]})"),
    Rewrite(
        "flatten",
        "input, start_dim: ... = 0, end_dim: ... = -1",
        lambda a: f"flatten(input, {_axis(a.start_dim)}, {_axis(a.end_dim)})",
    ),
    Rewrite("sum mean", "input, dim, keepdim=False", lambda a: f"{a.name}(input, {_axes(a.dim)}, keepdim)"),
    Rewrite(
        "cat stack",
        "tensors, dim: ... = 0",
        lambda a: f"{a.name}(tensors, {_axis(a.dim)})",
        when=lambda a: _is_complex(*a.tensors),
    ),
    Rewrite(" ".join(_TRANSFORMS), "input, n=None, dim: ... = -1, norm=None", _transform),
    Rewrite(
        " ".join(name + axes for name in _TRANSFORMS for axes in "2n"),
        "input, s=None, dim: ... = None, norm=None",
        _transform,
    ),
    Rewrite(
        "stft",
        "input, n_fft, hop_length=None, win_length=None, window=None, center=True, pad_mode='reflect',"
        " normalized=False, onesided=None, return_complex: ... = None, align_to_window=None",
        "stft(input, n_fft, hop_length, win_length, window=window, center=center, pad_mode=pad_mode,"
        " normalized=normalized, onesided=onesided)",
        when=_both_real("input", "window"),
    ),
)


@dataclass(slots=True)
class ComplexValues:
    """The names of a trace's complex tensors so far. Everything else knows them by their parts."""

    names: set[str] = field(default_factory=set)

    def lowered(
        self, step: ast.expr, results: Sequence[str], types: _Types, type_of: TypeOf
    ) -> tuple[ast.expr, _Types]:
        """A step and its recorded types, in real numbers. One with no complex tensor stays as it is."""
        made = [name for name, (dtype, _) in zip(results, types, strict=False) if dtype in _PARTS_DTYPES]
        if not made and not (self.names and any(getattr(node, "id", "") in self.names for node in ast.walk(step))):
            return step, types
        if not (formula := _on_parts(step, type_of, self.names)):
            raise Problem(Code.NOT_CAPTURABLE, f"has no formula on complex numbers for {quote(step)}")
        self.names.update(made)
        return formula, [(_PARTS_DTYPES[t], [*shape, 2]) if t in _PARTS_DTYPES else (t, shape) for t, shape in types]


def _on_parts(step: ast.expr, type_of: TypeOf, complex_names: Set[str]) -> ast.expr | None:
    def own_type(argument: ast.expr) -> TensorType | None:
        tensor = type_of(argument)
        is_complex = tensor and isinstance(argument, ast.Name) and argument.id in complex_names
        return Complex(tensor.shape[:-1], tensor.dtype) if tensor and is_complex else tensor

    keywords: list[ast.keyword]
    match step:
        case ast.Subscript(whole, index) if _is_complex(own_type(whole)):
            keys = index.elts if isinstance(index, ast.Tuple) else [index]
            to_the_end = any(isinstance(key, ast.Constant) and key.value is ... for key in keys)
            return ast.Subscript(whole, ast.Tuple([*keys, ast.Slice()], ast.Load()), ast.Load()) if to_the_end else step
        case ast.UnaryOp(ast.USub()):
            return step
        case ast.BinOp(left, op, right) if type(op) in OPERATOR_NAMES:
            name, positional, keywords = OPERATOR_NAMES[type(op)], [left, right], []
        case ast.Call(ast.Attribute(attr=name), positional, keywords):
            keywords = without_inert_keywords(keywords)
        case _:
            return None
    found = (each.apply(name, positional, keywords, own_type) for each in REWRITES if name in each.names.split())
    return next(filter(None, found), None)
