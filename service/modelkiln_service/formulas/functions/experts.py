"""Dropless mixtures of experts: tokens are sorted by expert, multiplied group by group, and put back."""

from fractions import Fraction

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Int, OptionalTensor, Tensor
from modelkiln_service.formulas.terms import Pieces, source_of
from modelkiln_service.shapes import DType, TensorType

FAMILY = Family("Mixtures of experts")

_DISPATCH = code.helper(
    "_dispatch",
    '''
    def _dispatch(x: torch.Tensor, experts: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A row for each choice of each token, sorted by expert; where each expert's rows end; each choice's row."""
        choices = experts.flatten()
        places = torch.arange(choices.size(0), device=choices.device)
        order = (choices * choices.size(0) + places).sort()[1]  # With no ties, every runtime gives one order.
        rows = F.embedding(order // experts.size(-1), x.reshape(-1, x.size(-1)))
        counts = choices.new_zeros(n).scatter_add(0, choices, torch.ones_like(choices))
        slots = torch.zeros_like(order).scatter(0, order, places)
        return rows, counts.cumsum(0).int(), slots.view_as(experts)
    ''',
)

_COMBINE = code.helper(
    "_combine",
    '''
    def _combine(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """For each token, the weighted sum of its rows."""
        return (F.embedding(slots, rows) * weights[..., None]).sum(-2).to(rows.dtype)
    ''',
)

_GROUPED_MM = code.helper(
    "_grouped_mm",
    '''
    def _grouped_mm(
        rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Multiplies each group of rows by its own matrix. `offs` says where each group ends."""
        # torch leaves unset the rows that are in no group. Here every row is in one.
        inner = offs[:-1].clamp(0, rows.size(0)).sort()[0]
        ends = torch.cat([inner, offs.new_full([1], rows.size(0))])
        result = _multiply_groups(rows, weights, ends)
        if bias is not None:
            group = (torch.arange(rows.size(0), device=rows.device)[:, None] >= inner).sum(1)
            result = result + bias.index_select(0, group).to(result.dtype)
        return result


    def _multiply_groups(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():
            if torch.jit.is_tracing():  # A trace would keep a list of sizes as constants.
                groups = rows.tensor_split(ends[:-1].long().cpu())
                return torch.cat([group @ matrix for group, matrix in zip(groups, weights.unbind())])
            device = rows.device.type
            if device == "meta":  # There are no values to route by, and one group costs what all do.
                return rows @ weights[0]
            if torch.is_autocast_enabled(device) and rows.dtype != torch.float64:
                rows, weights = (each.to(torch.get_autocast_dtype(device)) for each in (rows, weights))
            if _has_grouped_kernel(weights) and rows.size(0) > 1:
                result = F.grouped_mm(rows.contiguous(), weights, offs=ends)
                # The kernel's backward takes only a dense gradient, which that of a sum is not.
                if torch.compiler.is_compiling():
                    return result * 1
                if result.requires_grad:
                    result.register_hook(_dense)
                return result
        sizes = _group_sizes(ends, rows)
        # Each gradient is made in its weight's own layout, which saves transposing them all.
        if weights.stride(1) == 1:
            return torch.cat([F.linear(x, w) for x, w in zip(rows.split(sizes), weights.transpose(1, 2).unbind())])
        return torch.cat([x.mm(w) for x, w in zip(rows.split(sizes), weights.unbind())])


    def _group_sizes(ends: torch.Tensor, rows: torch.Tensor) -> list[int]:
        """How many of the rows are in each group."""
        sizes: list[int] = (ends - F.pad(ends[:-1], [1, 0])).long().tolist()
        return sizes


    def _dense(gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient.contiguous()


    def _has_grouped_kernel(weights: torch.Tensor) -> bool:
        """torch's kernel needs strides of 16 bytes, and has no float64. Compiled or on a GPU, it needs bfloat16."""
        if torch.compiler.is_exporting() or not (weights.is_contiguous() or weights.mT.is_contiguous()):
            return False
        if weights.size(0) == 1 or any(size * weights.element_size() % 16 for size in weights.shape[1:]):
            return False
        if weights.is_cuda:
            return weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weights.device) >= (8, 0)
        if torch.compiler.is_compiling():
            return weights.is_cpu and weights.dtype == torch.bfloat16
        return weights.is_cpu and weights.dtype != torch.float64
    ''',
)


@FAMILY.declare(Api.CUSTOM)
def dispatch(call: CallSite, x: Tensor, experts: Tensor, n: Int) -> Pieces:
    checks.has_rank(checks.floating(x), "tokens", 1)
    checks.has_rank(experts, "experts", 1)
    checks.has_dtype(experts, "experts", DType.INT64)
    checks.same_shape(call, experts.shape, (*x.shape[:-1], experts.shape[-1]), "experts")
    for size, what in ((n, "the number of experts"), (experts.shape[-1], "top_k"), (x.shape[-1], "the width")):
        checks.at_least(call, size, 1, what)
    call.write("dispatch(x, experts, n)", dispatch=_DISPATCH)
    top_k = call.constraints.simplify(experts.shape[-1])
    offs = TensorType((n,), DType.INT32, top_k=top_k if isinstance(top_k, int) else 0)
    rows = x.with_shape((experts.numel, x.shape[-1]))
    return Pieces((rows, offs, experts.with_dtype(DType.INT64)), ("rows", "offs", "slots"))


@FAMILY.declare(Api.CUSTOM)
def grouped_mm(
    call: CallSite, mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: OptionalTensor | None = None
) -> TensorType:
    checks.has_rank(checks.floating(mat_a), "rows", 2, 2)
    checks.has_rank(mat_b, "a stack of matrices", 3, 3)
    checks.has_dtype(mat_b, "the matrices", mat_a.dtype)
    checks.not_empty(call, mat_b)
    groups, inner, outer = mat_b.shape
    if not call.constraints.equal(mat_a.shape[1], inner):
        message = f"cannot multiply rows of {mat_a.shape[1]} features by matrices of {inner} by {outer}"
        raise checks.shape_error(message, "if they are stored as Linear's weights are, write transpose(..., 1, 2)")
    checks.has_dtype(offs, "offs", DType.INT32)
    checks.same_shape(call, offs.shape, (groups,), "offs, one for each matrix,")
    if bias is not None:
        checks.has_dtype(bias, "the bias", mat_a.dtype)
        checks.same_shape(call, bias.shape, (groups, outer), "a bias")
    call.checker.count_macs(mat_a.shape[0], inner, outer)
    if offs.top_k and isinstance(count := call.constraints.simplify(groups), int):
        share = min(Fraction(offs.top_k, count), Fraction(1))
        stacks = (source_of(call.values[name]) for name in ("mat_b", "bias") if name in call.values)
        call.checker.routed = [*call.checker.routed, *((stack, share) for stack in stacks)]
    call.write_call(_GROUPED_MM)
    return mat_a.with_shape((mat_a.shape[0], outer))


@FAMILY.declare(Api.CUSTOM)
def combine(call: CallSite, rows: Tensor, slots: Tensor, weights: Tensor) -> TensorType:
    checks.has_rank(checks.floating(rows), "rows", 2, 2)
    checks.has_rank(slots, "slots", 1)
    checks.has_dtype(slots, "slots", DType.INT64)
    checks.same_size(call, rows.shape[0], slots.numel, "the numbers of rows and of slots")
    checks.same_shape(call, checks.floating(weights).shape, slots.shape, "weights")
    call.write_call(_COMBINE)
    call.follows_model = rows.follows(call.checker.dtype)
    return rows.with_shape((*slots.shape[:-1], rows.shape[1]))
