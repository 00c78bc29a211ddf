"""Functions that read or write elements by a mask or by indices, and those that graph layers are made of."""

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Flag, Int, Length, Operand, Real, Tensor, Text
from modelkiln_service.formulas.subscripts import require_position, require_positions
from modelkiln_service.formulas.terms import Gap
from modelkiln_service.shapes import DType, TensorType, format_shape

FAMILY = Family("Masks and indices")
GRAPHS = Family("Graphs")

_INDEX_DTYPES = (DType.INT64, DType.INT32)

_WITH_SELF_LOOPS = code.helper(
    "_with_self_loops",
    '''
    def _with_self_loops(edge_index: torch.Tensor, n: int) -> torch.Tensor:
        """The edges between different nodes, and then one loop for each node."""
        between = torch.nonzero(edge_index[0] != edge_index[1]).squeeze(1)
        loops = torch.arange(n, dtype=edge_index.dtype, device=edge_index.device).expand(2, -1)
        return torch.cat([edge_index.index_select(1, between), loops], dim=1)
    ''',
)

_SEGMENT_SOFTMAX = code.helper(
    "_segment_softmax",
    '''
    def _segment_softmax(x: torch.Tensor, index: torch.Tensor, n: int) -> torch.Tensor:
        """A softmax over each group of rows that have the same index."""
        zeros = x.new_zeros([n] + list(x.shape[1:]))
        spread = index.reshape([-1] + [1] * (x.dim() - 1)).expand_as(x)
        peaks = zeros.scatter_reduce(0, spread, x.detach(), "amax", include_self=False)
        weights = (x - peaks.index_select(0, index)).exp()
        return weights / zeros.scatter_add(0, spread, weights).index_select(0, index)
    ''',
)


@FAMILY.declare(Api.METHOD)
def masked_fill(call: CallSite, input: Tensor, mask: Tensor, value: Real) -> TensorType:
    checks.has_dtype(mask, "the mask", DType.BOOL)
    checks.fits(value, input.dtype)
    return input.with_shape(checks.broadcast(call, input, mask))


@FAMILY.declare(Api.METHOD, "masked_fill")
def masked_fill_from_tensor(call: CallSite, input: Tensor, mask: Tensor, value: Tensor) -> TensorType:
    checks.has_rank(value, "a value", 0, 0)
    checks.has_dtype(value, "the value", input.dtype)
    # Unlike masked_fill, this exports without reading the value.
    call.write("torch.where(mask, value, input)")
    return masked_fill(call, input, mask, 0)


@FAMILY.declare(Api.METHOD)
def masked_scatter(call: CallSite, input: Tensor, mask: Tensor, source: Tensor) -> TensorType:
    checks.has_dtype(source, "the source", input.dtype)
    return masked_fill(call, input, mask, 0)


@FAMILY.declare(Api.CUSTOM)
def assign(call: CallSite, part: Tensor, value: Operand) -> TensorType:
    """A call in its right form never comes here, since the binder needs the subscript's syntax."""
    raise checks.invalid("wants a subscript to assign to", hint="write assign(x[index], value)")


@FAMILY.declare(Api.TORCH, "tril", "triu")
def triangle(call: CallSite, input: Tensor, diagonal: Length = 0) -> TensorType:
    checks.has_rank(input, "a tensor", 2)
    return input


@FAMILY.declare(Api.FUNCTIONAL)
def one_hot(call: CallSite, tensor: Tensor, num_classes: Length) -> TensorType:
    checks.has_dtype(tensor, "the classes", DType.INT64)
    checks.at_least(call, num_classes, 1, "num_classes")
    require_positions(tensor, num_classes, -1, call.constraints)
    return tensor.with_shape((*tensor.shape, num_classes))


@FAMILY.declare(Api.FUNCTIONAL)
def embedding(call: CallSite, input: Tensor, weight: Tensor, padding_idx: Int | None = None) -> TensorType:
    checks.has_dtype(input, "the indices", *_INDEX_DTYPES)
    checks.has_rank(weight, "a weight", 2, 2)
    require_positions(input, weight.shape[0], 0, call.constraints)
    if padding_idx is not None:
        require_position(padding_idx, weight.shape[0], 0, call.constraints)
    return weight.with_shape((*input.shape, weight.shape[1]))


@FAMILY.declare(Api.METHOD)
def index_select(call: CallSite, input: Tensor, dim: Int, index: Tensor) -> TensorType:
    checks.has_dtype(index, "the index", *_INDEX_DTYPES)
    checks.has_rank(index, "an index", 0, 1)
    axis = checks.axis_of(call, input, dim)
    require_positions(index, input.shape[axis], axis, call.constraints)
    return checks.resized(input, axis, index.numel)


@FAMILY.declare(Api.METHOD)
def index_add(call: CallSite, input: Tensor, dim: Int, index: Tensor, source: Tensor, *, alpha: Real = 1) -> TensorType:
    checks.has_dtype(source, "the source", input.dtype)
    checks.same_shape(call, source.shape, index_select(call, input, dim, index).shape, "a source")
    checks.fits(alpha, input.dtype)
    return input


def _check_index(call: CallSite, tensor: TensorType, index: TensorType, free_axis: int | None, what: str) -> None:
    """An index that has an entry for each element that it moves."""
    checks.has_dtype(index, "the index", DType.INT64)
    checks.has_rank(index, "an index", tensor.rank, tensor.rank)
    for axis, (size, used) in enumerate(zip(tensor.shape, index.shape, strict=True)):
        if axis != free_axis:
            checks.at_least(call, size, used, f"axis {axis} of the {what}")
        else:
            require_positions(index, size, axis, call.constraints)


@FAMILY.declare(Api.METHOD)
def gather(call: CallSite, input: Tensor, dim: Int, index: Tensor) -> TensorType:
    _check_index(call, input, index, checks.axis_of(call, input, dim), "input")
    return input.with_shape(index.shape)


@FAMILY.declare(Api.METHOD, "scatter", "scatter_add")
def scatter(call: CallSite, input: Tensor, dim: Int, index: Tensor, src: Tensor) -> TensorType:
    gather(call, input, dim, index)
    _check_index(call, src, index, None, "source")
    shapes = [format_shape(map(call.constraints.simplify, tensor.shape)) for tensor in (src, index)]
    if shapes[0] != shapes[1]:
        reason = f"the gradient of {call.name} needs a source of its index's shape, {shapes[1]}, and has {shapes[0]}"
        gap = Gap(reason, "expand the index to the source's shape, or slice the source")
        # These reductions work out the gradient of the input from the source.
        call.lacks_derivative(gap, "src", *["input"] * (call.values.get("reduce") in ("prod", "amax", "amin")))
    checks.has_dtype(src, "the source", input.dtype)
    return input


@FAMILY.declare(Api.METHOD, "scatter")
def scatter_value(call: CallSite, input: Tensor, dim: Int, index: Tensor, value: Real) -> TensorType:
    gather(call, input, dim, index)
    checks.fits(value, input.dtype)
    return input


@FAMILY.declare(Api.METHOD)
def scatter_reduce(
    call: CallSite, input: Tensor, dim: Int, index: Tensor, src: Tensor, reduce: Text, *, include_self: Flag = True
) -> TensorType:
    checks.one_of(reduce, "reduction", ["sum", "prod", "mean", "amax", "amin"])
    checks.numeric(input.dtype)
    return scatter(call, input, dim, index, src)


@GRAPHS.declare(Api.CUSTOM)
def with_self_loops(call: CallSite, edge_index: Tensor, n: Length) -> TensorType:
    checks.has_dtype(edge_index, "edge_index", DType.INT64)
    checks.has_rank(edge_index, "an edge_index", 2, 2)
    checks.same_shape(call, edge_index.shape, (2, edge_index.shape[1]), "an edge_index")
    checks.at_least(call, n, 1, "the number of nodes")
    call.write("loop(edge_index, n)", loop=_WITH_SELF_LOOPS)
    return edge_index.with_shape((2, call.constraints.fresh("E_loops", (call.name, edge_index.shape[1], n))))


@GRAPHS.declare(Api.CUSTOM)
def segment_softmax(call: CallSite, x: Tensor, index: Tensor, n: Length) -> TensorType:
    checks.has_rank(checks.floating(x), "scores", 1)
    checks.has_dtype(index, "the index", DType.INT64)
    checks.same_shape(call, index.shape, x.shape[:1], "an index")
    checks.at_least(call, n, 1, "the number of segments")
    require_positions(index, n, 0, call.constraints)
    call.write("normalise(x, index, n)", normalise=_SEGMENT_SOFTMAX)
    return x
