"""Rewrites of the calls that make a tensor, or that give one all new values in place."""

import ast

from modelkiln_service.capture.rewrites.matching import Arguments, Rewrite, is_tensor


def _whole_range(a: Arguments) -> str:
    """Whole floats, which torch takes for a range of integers and a formula does not."""
    bounds = {"start": a.start, "end": a.end, "step": a.step}
    floats = {name: int(each) for name, each in bounds.items() if type(each) is float}
    if not floats or any(each != bounds[name] for name, each in floats.items()):
        return ""
    return f"arange({', '.join(str(floats.get(name, name)) for name in bounds)}, dtype=dtype)"


def _shifted_range(a: Arguments) -> str:
    """Centres of cells, as in `arange(0.5, n)`: only a range of whole numbers may end at a size that is not fixed."""
    if not (type(a.start) is float and isinstance(a.end, ast.expr) and type(a.step) is int and a.step > 0):
        return ""
    whole, fraction = divmod(a.start, 1)
    return f"to(arange({int(whole)}, end, step, dtype=float64) + {fraction}, dtype)" if fraction else ""


REWRITES = (
    Rewrite("arange", "start, end, step=1, *, dtype", _shifted_range),
    Rewrite("arange", "start, end, step: ... = 1, *, dtype", _whole_range, when=lambda a: a.dtype.is_integer),
    Rewrite("new_zeros new_ones", "input, *size, dtype", lambda a: f"{a.name[4:]}(size, dtype=dtype)"),
    Rewrite("new_full", "input, size, fill_value, *, dtype", "full(size, fill_value, dtype=dtype)"),
    Rewrite("new_tensor", "input, data, *, dtype", "tensor(data, dtype=dtype)"),
    Rewrite(
        "new_tensor",
        "input, data",
        lambda a: f"type_as(tensor(data, dtype={'float64' if a.input.dtype.is_floating else a.input.dtype}), input)",
    ),
    Rewrite("tensor as_tensor asarray", "data, dtype", "zeros([0], dtype=dtype)", when=lambda a: a.data == []),
    Rewrite("as_tensor asarray", "data, dtype=None", "data", "to(data, dtype)", when=lambda a: is_tensor(a.data)),
    Rewrite(
        "tensor", "data, *, dtype=None", "detach(data)", "to(detach(data), dtype)", when=lambda a: is_tensor(a.data)
    ),
    Rewrite("as_tensor asarray scalar_tensor", "data, dtype=None", "tensor(data, dtype=dtype)"),
    Rewrite(
        "full",
        "size, fill_value, *, dtype",
        "expand(to(fill_value, dtype), size)",
        when=lambda a: a.fill_value.rank == 0,
    ),
    Rewrite(
        "range",
        "start, end, step=1, *, dtype",
        "arange(start, end + 1, step, dtype=dtype)",
        when=lambda a: {type(a.start), type(a.end), type(a.step)} == {int} and a.step > 0,
    ),
    Rewrite(
        "logspace",
        "start, end, steps, base=10.0, *, dtype",
        "to(base ** linspace(start, end, steps, dtype=float64), dtype)",
    ),
    Rewrite("Tensor.zero", "input", "zeros_like(input)"),
    Rewrite("fill", "input, value", "full_like(input, value)"),
    Rewrite("fill", "input, value", "expand_as(type_as(value, input), input)"),
    Rewrite("Tensor.copy", "input, src", "src", when=lambda a: is_tensor(a.src) and a.src == a.input),
    Rewrite("Tensor.copy", "input, src", "expand_as(type_as(src, input), input)"),
    Rewrite(
        "Tensor.normal",
        "input, mean=0, std=1",
        "randn_like(input)",
        "randn_like(input) * std",
        "randn_like(input) * std + mean",
    ),
    Rewrite("Tensor.uniform", "input, a=0, b=1", "rand_like(input)", "rand_like(input) * (b - a) + a"),
    Rewrite("Tensor.exponential", "input, lambd=1", "-log1p(-rand_like(input))", "-log1p(-rand_like(input)) / lambd"),
    Rewrite("Tensor.bernoulli", "input, p", "type_as(rand_like(input, dtype=float32) < p, input)"),
    Rewrite("torch.normal", "mean, std, size, *, dtype", "randn(size, dtype=dtype) * std + mean"),
)
