"""Checks of an op's input tensors, by port. Each raises a `Problem` that says what was wanted and what was given."""

from collections.abc import Collection

from modelkiln_service.diagnostics import Code, Problem, either
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import RANGES, DType
from modelkiln_service.shapes.sizes import Size, is_batch
from modelkiln_service.shapes.tensors import Shape, TensorType, format_shape

ANY = frozenset(DType)
FLOATING = frozenset(dtype for dtype in DType if dtype.is_floating)
NUMERIC = ANY - {DType.BOOL}
HALF = frozenset([DType.FLOAT16, DType.BFLOAT16])
INDICES = frozenset([DType.INT32, DType.INT64])

_DTYPE_CLASSES = {NUMERIC: "a numeric dtype", FLOATING: "a floating dtype"}
_SPATIAL_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}
_IMAGE_FORMS = {axes: (f"N, C, {form}", f"C, {form}") for axes, form in _SPATIAL_AXES.items()}


def warn(checker: Checker, param: str, message: str, hint: str) -> None:
    checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint, param))


def of_dtype(checker: Checker, allowed: Collection[DType], port: str = "input") -> TensorType:
    tensor = checker.inputs[port]
    if tensor.dtype in allowed:
        return tensor
    ordered = [dtype for dtype in DType if dtype in allowed]
    wants = _DTYPE_CLASSES.get(frozenset(allowed)) or either(ordered)
    best = checker.dtype if checker.dtype in allowed else ordered[-1]
    cast = "model_dtype" if best is checker.dtype is not DType.FLOAT32 else best
    hint = f"make it {best} at its source, or cast it with the formula to({checker.producer(port)}, {cast})"
    raise checker.mismatch(port, wants, actual=tensor.dtype, hint=hint)


def like_weights(checker: Checker, port: str = "input") -> TensorType:
    """An input that is multiplied by weights, and so must have their dtype."""
    return of_dtype(checker, (checker.dtype,), port)


def floating_result(dtype: DType) -> DType:
    """What torch gives where a function of integers has fractions."""
    return dtype if dtype.is_floating else DType.FLOAT32


def fits(param: str, value: float, dtype: DType) -> None:
    """A param that torch converts to the input's dtype, refusing any overflow."""
    low, high = RANGES.get(dtype, (value, value))
    if not low <= value <= high:
        message, expected = f"has {param} {value:g}, which {dtype} cannot hold", f"from {low:g} to {high:g}"
        raise Problem(Code.INVALID_PARAM, message, f"use a value {expected}", param, "", expected, f"{value:g}")


def of_rank(checker: Checker, *forms: str, port: str = "input", may_be_empty: bool = False) -> TensorType:
    """An input in one of these forms, such as "N, C, L". A form with "..." takes any number of axes there.

    In the others, no axis may be empty but the batch of images.
    """
    tensor = checker.inputs[port]
    rank = len(tensor.shape)
    for form in forms:
        if "..." in form:
            if rank >= form.count(","):
                return tensor
        elif rank == (form.count(",") + 1 if form else 0):
            return tensor if may_be_empty else not_empty(checker, port, first_axis=int(form.startswith("N, C, ")))
    raise checker.mismatch(port, either(f"[{form}]" for form in forms), hint=checker.rank_hint)


def not_empty(checker: Checker, port: str = "input", *, first_axis: int = 0) -> TensorType:
    """A slice such as `x[:, 1:]` may leave an axis empty, which torch's layers of images and sequences refuse."""
    tensor = checker.inputs[port]
    for size in tensor.shape[first_axis:]:
        if not (size > 0 if type(size) is int else checker.constraints.not_empty(size)):
            raise checker.mismatch(port, "a tensor that is not empty", hint="check the slices that lead to it")
    return tensor


def has_norm(checker: Checker, p: float, shape: Shape) -> None:
    """Along the last axis. A norm of negative order has no value for an empty one."""
    if p < 0 and not all(map(checker.constraints.not_empty, shape[-1:])):
        message = f"has p {p:g}, and no such norm of the empty last axis of {format_shape(shape)}"
        raise Problem(Code.SHAPE_MISMATCH, message, "check the slices that lead to it", "p")


def spatial_form(axes: int) -> str:
    return _SPATIAL_AXES[axes]


def spatial(checker: Checker, axes: int) -> tuple[Shape, Shape]:
    """An image-like input, batched or not: its sizes up to the channels, and its spatial ones."""
    shape = of_rank(checker, *_IMAGE_FORMS[axes]).shape
    return shape[:-axes], shape[-axes:]


def of_shape(checker: Checker, port: str, shape: Shape, hint: str) -> TensorType:
    tensor = checker.inputs[port]
    if tensor.rank != len(shape) or not all(map(checker.constraints.equal, shape, tensor.shape)):
        raise checker.mismatch(port, format_shape(shape), hint=hint)
    return tensor


def present(checker: Checker, port: str, hint: str) -> TensorType:
    """An optional input that this use of a layer cannot do without."""
    if port not in checker.inputs:
        raise Problem(Code.WRONG_INPUTS, f"needs the input {port}", hint, expected=port)
    if checker.inputs[port].optional:
        message = f"needs a tensor for {port}, and {checker.producer(port)} may be None"
        raise Problem(Code.WRONG_INPUTS, message, hint, port=port)
    return checker.inputs[port]


def broadcast(checker: Checker, *ports: str) -> Shape:
    shape: Shape = ()
    for port in ports:
        try:
            shape = checker.broadcast(shape, checker.inputs[port].shape)
        except Problem as problem:
            problem.port = port
            raise
    return shape


def long_enough(checker: Checker, axis: int, least: Size, *, param: str, hint: str, port: str = "input") -> None:
    size = checker.inputs[port].shape[axis]
    if not checker.constraints.at_least(size, least):
        wants = f"a size of at least {least} on axis {axis % checker.inputs[port].rank}"
        raise checker.mismatch(port, wants, expected=f">= {least}", actual=size, hint=hint, param=param)


def multiple_of(checker: Checker, axis: int, divisor: int, *, param: str, hint: str) -> Size:
    """The size of an axis of the input, divided by something that must go into it."""
    tensor = checker.inputs["input"]
    size = tensor.shape[axis]
    if not checker.constraints.divisible(size, divisor):
        wants = f"a multiple of {divisor}"
        place = f"{wants} on axis {axis % tensor.rank}"
        raise checker.mismatch("input", place, expected=wants, actual=size, hint=hint, param=param)
    return size // divisor


def sequence(checker: Checker, port: str, *, batch_first: bool) -> tuple[Shape, Size, Size]:
    """A sequence of vectors: its batch size, as a shape of one axis or none, its length, and its width."""
    shape = of_rank(checker, "N, L, E" if batch_first else "L, N, E", "L, E", port=port).shape
    if len(shape) == 2:
        return (), shape[0], shape[1]
    length_axis = int(batch_first)
    return (shape[1 - length_axis],), shape[length_axis], shape[2]


def warn_if_batch_is_time(checker: Checker, port: str, *, batch_first: bool) -> None:
    batch, length, _ = sequence(checker, port, batch_first=batch_first)
    if is_batch(length):
        shape = format_shape(checker.inputs[port].shape)
        message = f"reads the batch axis {length} of {shape} as time, so samples of a batch affect each other"
        hint = f"set batch_first to {str(not batch_first).lower()}" if batch else "add a time axis with Unsqueeze"
        checker.warnings.append(Problem(Code.BATCH_FIRST, message, hint, "batch_first", port))
