"""Linear recurrences in chunks: Mamba-2's scan and the gated delta rule."""

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import FixedFloat, Flag, Int, OptionalTensor, Tensor
from modelkiln_service.formulas.functions.recurrence_code import GATED_DELTA_RULE, MAMBA2_SCAN
from modelkiln_service.formulas.terms import Pieces
from modelkiln_service.shapes import DType, Shape, TensorType

FAMILY = Family("Recurrences")

LARGEST_CHUNK = 4096


@FAMILY.declare(Api.CUSTOM)
def mamba2_scan(
    call: CallSite,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: OptionalTensor | None = None,
    *,
    initial_state: OptionalTensor | None = None,
    seq_idx: OptionalTensor | None = None,
    chunk_size: Int = 64,
) -> Pieces:
    _check_heads(call, ("x", x), ("B", B))
    batch, length, heads, width = x.shape
    state = (batch, heads, width, B.shape[3])
    others = {"dt": (dt, (batch, length, heads)), "A": (A, (heads,)), "C": (C, B.shape), "D": (D, (heads,))}
    _check_others(call, x, {**others, "initial_state": (initial_state, state)}, seq_idx)
    _count_macs(call, x, B, chunk_size, passes=1)
    call.write("scan(x, dt, A, B, C, D, initial_state, seq_idx, chunk_size)", scan=MAMBA2_SCAN)
    return _results(call, x, state)


@FAMILY.declare(Api.CUSTOM)
def gated_delta_rule(
    call: CallSite,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: FixedFloat | None = None,
    initial_state: OptionalTensor | None = None,
    seq_idx: OptionalTensor | None = None,
    use_qk_l2norm: Flag = False,
    chunk_size: Int = 64,
) -> Pieces:
    _check_heads(call, ("v", v), ("k", k))
    batch, _, heads, width = v.shape
    state = (batch, heads, k.shape[3], width)
    others = {"q": (q, k.shape), "g": (g, v.shape[:3]), "beta": (beta, v.shape[:3])}
    _check_others(call, v, {**others, "initial_state": (initial_state, state)}, seq_idx)
    _count_macs(call, v, k, chunk_size, passes=2)
    template = "scan(q, k, v, g, beta, scale, initial_state, seq_idx, use_qk_l2norm, chunk_size)"
    call.write(template, scan=GATED_DELTA_RULE)
    return _results(call, v, state)


def _check_heads(call: CallSite, values: tuple[str, TensorType], keys: tuple[str, TensorType]) -> None:
    """Each of the keys' heads serves a run of the values' heads."""
    (v_name, v), (k_name, k) = values, keys
    for name, tensor in (values, keys):
        if tensor.rank != 4:
            raise checks.shape_error(f"wants {name} of shape [batch, length, heads, width], and has {tensor}")
        checks.not_empty(call, checks.floating(tensor))
    _check_dtype(k, k_name, v)
    checks.same_shape(call, k.shape, (*v.shape[:2], *k.shape[2:]), k_name)
    if not call.constraints.divisible(v.shape[2], k.shape[2]):
        message = f"cannot share the {k.shape[2]} heads of {k_name} among the {v.shape[2]} heads of {v_name}"
        raise checks.shape_error(message, f"the heads of {v_name} must be a multiple of them")


def _check_others(
    call: CallSite, v: TensorType, others: dict[str, tuple[TensorType | None, Shape]], seq_idx: TensorType | None
) -> None:
    for name, (tensor, shape) in others.items():
        if tensor is not None:
            checks.same_shape(call, tensor.shape, shape, name)
            _check_dtype(tensor, name, v)
    if seq_idx is not None:
        checks.same_shape(call, seq_idx.shape, v.shape[:2], "seq_idx")
        checks.has_dtype(seq_idx, "seq_idx", DType.INT64, DType.INT32)


def _check_dtype(tensor: TensorType, name: str, v: TensorType) -> None:
    checks.has_dtype(tensor, name, v.dtype, DType.FLOAT32)


def _count_macs(call: CallSite, v: TensorType, k: TensorType, chunk_size: int, *, passes: int) -> None:
    """A pass reads the state and the chunk: once with the queries, and in the delta rule once with the keys."""
    if not 1 <= chunk_size <= LARGEST_CHUNK:
        raise checks.invalid(f"has chunk_size {chunk_size}, which is not from 1 to {LARGEST_CHUNK}")
    batch, length, heads, width = v.shape
    groups, key_width = k.shape[2:]
    chunks, steps = (length + chunk_size - 1) // chunk_size, call.constraints.minimum(length, chunk_size)
    call.checker.count_macs(passes, batch, chunks, steps, steps, groups, key_width)
    call.checker.count_macs(passes, batch, chunks, steps, steps, heads, width)
    call.checker.count_macs(passes + 1, batch, chunks, steps, heads, width, key_width)


def _results(call: CallSite, v: TensorType, state: Shape) -> Pieces:
    call.follows_model = False  # The state stays float32 when the module is cast to a half.
    wide = DType.FLOAT64 if v.dtype is DType.FLOAT64 else DType.FLOAT32
    return Pieces((v.with_shape(v.shape), TensorType(state, wide)), ("output", "final_state"))
