"""What each style needs of the node that it is given to, and the placement of that node's output."""

from collections.abc import Mapping

from modelkiln_service.analysis.tensor_parallel.experts import EXPERTS
from modelkiln_service.analysis.tensor_parallel.layers import builtin_name, is_plain
from modelkiln_service.analysis.tensor_parallel.placement import Content, Counts, Shard, Value, wrong
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.plan.model import Expression, Graph, Layer, Operation, Ref
from modelkiln_service.plan.tensor_parallel import Entry, Split, Style

_PRODUCTS = {"_1": 0, "t(_1)": 1, "transpose(_1, 0, 1)": 1, "transpose(_1, 1, 0)": 1}
"""How a block may hand its weight to `linear`, and which axis then has the output features."""


def apply_style(
    entry: Entry, operation: Operation, inputs: Mapping[str, Value], counts: Counts
) -> tuple[Split, Shard | None]:
    if entry.style in (Style.SPLIT, Style.EXPERTS):
        return _split_tensor(entry, operation, counts)
    if entry.style is Style.GATHERED:
        return _gathered(entry, operation, inputs, counts)
    output_axis, has_bias = _projection(entry, operation)
    (given,), (result,) = inputs.values(), operation.outputs.values()
    is_table = isinstance(operation, Layer) and builtin_name(operation) == "Embedding"
    if given.shard and (entry.style is not Style.ROWS or is_table):
        hint = "a projection that reads a shard takes `rows`; or make the one before it `gathered_columns`"
        raise wrong(f"is split by {entry.style}, which needs a whole input, and {given.name} is {given.shard}", hint)
    if entry.style is Style.ROWS:
        if is_table and entry.parts > 1:
            raise _misfit(entry, "a vocabulary has no parts", "leave parts out")
        if not is_table:
            _require_split(entry, given, Shard(given.type.rank - 1, entry.parts) if given.shard else None)
            counts.append((_per_part(entry, given.type.shape[-1]), "input features"))
        return Split(entry.style, (("weight", 1 - output_axis),), entry.parts, given.shard is None), None
    split = Split(entry.style, (("weight", output_axis), ("bias", 0))[: 1 + has_bias], entry.parts)
    if entry.style is Style.GATHERED_COLUMNS:  # Its shards may be uneven.
        return split, None
    counts.append((_per_part(entry, result.shape[-1]), "output features"))
    return split, Shard(result.rank - 1, entry.parts)


def _split_tensor(entry: Entry, operation: Operation, counts: Counts) -> tuple[Split, Shard]:
    kinds = ("Parameter", "Buffer") if entry.style is Style.SPLIT else ("Parameter",)
    if not isinstance(operation, Layer) or builtin_name(operation) not in kinds:
        raise _misfit(entry, f"it is no {' or '.join(kinds)}", "name the nodes that hold the tensors")
    shape = operation.weights[0].shape
    if not -len(shape) <= entry.axis < len(shape):
        raise _misfit(entry, f"its tensor has no axis {entry.axis}")
    axis, is_stack = entry.axis % len(shape), entry.style is Style.EXPERTS
    counts.append((_per_part(entry, shape[axis]), EXPERTS if is_stack else "values"))
    shard = Shard(axis, entry.parts, Content.STACK if is_stack else Content.FEATURES)
    return Split(entry.style, (("", axis),), entry.parts), shard


def _gathered(entry: Entry, operation: Operation, inputs: Mapping[str, Value], counts: Counts) -> tuple[Split, Shard]:
    is_norm = isinstance(operation, Layer) and builtin_name(operation) in ("LayerNorm", "RMSNorm", "Identity")
    is_simple = isinstance(operation, Graph) and len(operation.ports) == len(operation.outputs) == len(inputs) == 1
    if not (is_norm or is_simple):
        raise _misfit(entry, "it is neither a norm nor a block with one input and one output")
    (given,), (result,) = inputs.values(), operation.outputs.values()
    if not (result.rank and result.dtype.is_floating and given.type.dtype.is_floating):
        raise _misfit(entry, f"it maps {given.type} to {result}, and both need floating features")
    _require_split(entry, given, Shard(given.type.rank - 1))
    counts.append((_per_part(entry, result.shape[-1]), "output features"))
    return Split(entry.style, (), whole_input=False), Shard(result.rank - 1)


def _projection(entry: Entry, operation: Operation) -> tuple[int, bool]:
    """The axis of its weight that has the output features, and whether it has a bias."""
    if isinstance(operation, Layer) and builtin_name(operation) in ("Linear", "Embedding"):
        if not is_plain(operation):
            raise _misfit(entry, "weight_norm, max_norm, sparse and scale_grad_by_freq need the whole weight")
        return int(builtin_name(operation) == "Embedding"), len(operation.weights) > 1
    if isinstance(operation, Graph) and (found := _block_projection(operation)):
        return found
    reason = "it is no Linear or Embedding, nor a block that is only `linear` of its own weight and bias"
    raise _misfit(entry, reason, "give the styles to the layers within it, or unsplit the block around it with `whole`")


def _block_projection(graph: Graph) -> tuple[int, bool] | None:
    """As GPT-2's Conv1D is."""
    if len(graph.steps) not in (2, 3) or not len(graph.inputs) == len(graph.ports) == 1:
        return None
    *tensors, last = graph.steps
    if not isinstance(last.operation, Expression):
        return None
    names = {
        Ref(step.id, "output"): step.attribute
        for step in tensors
        if isinstance(step.operation, Layer) and builtin_name(step.operation) == "Parameter"
    }
    names[Ref(next(iter(graph.inputs)))] = ""
    formula, has_bias = last.operation.formula, len(tensors) == 2
    read = [names.get(last.inputs[str(key)]) for key in formula.operands]  # type: ignore[arg-type]
    if read != ["", "weight", "bias"][: 1 + len(tensors)] or {ref.node for ref in graph.results.values()} != {last.id}:
        return None
    shapes = [step.operation.weights[0].shape for step in tensors if isinstance(step.operation, Layer)]
    features = next(iter(graph.outputs.values())).shape[-1:]
    if sorted(map(len, shapes)) != [1, 2][-len(shapes) :] or (has_bias and features not in shapes):
        return None
    products = {f"linear(_0, {weight}{', bias=_2' * has_bias})": axis for weight, axis in _PRODUCTS.items()}
    return (products[formula.text], has_bias) if formula.text in products else None


def _require_split(entry: Entry, given: Value, shard: Shard | None) -> None:
    if given.shard != shard:
        message = f"is {entry.style}, which needs its input {shard}, and {given.name} is {given.shard or 'whole'}"
        raise wrong(message, "move the split axis last, as flatten(transpose(x, 1, 2), 2) does, and match its parts")


def _per_part(entry: Entry, size: object) -> int:
    if not isinstance(size, int) or not size or size % entry.parts:
        raise _misfit(entry, f"a size of {size} cannot be split{f' in {entry.parts} equal parts' * (entry.parts > 1)}")
    return size // entry.parts


def _misfit(entry: Entry, reason: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_PLAN, f"cannot take the style {entry.style}: {reason}", hint)
