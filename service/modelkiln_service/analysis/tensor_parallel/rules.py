"""The placement rule of each function that is right on a shard. Any other function is refused one."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from modelkiln_service.analysis.tensor_parallel import reshaping
from modelkiln_service.analysis.tensor_parallel.placement import Axes, Call, Content, Shard, Value, wrong
from modelkiln_service.formulas.functions import arithmetic, pointwise

Rule: TypeAlias = Callable[[Call], Shard | None]

HEADS = ("heads", "key and value heads")

_ATTENTION_AXES: dict[str, Axes] = {"sinks": [1], "documents": [0, None]}
"""The other arguments of attention end in two axes of positions or features."""


def place(call: Call) -> Shard | None:
    for value in call.tensors():
        if value.shard and value.shard.is_opaque:
            raise wrong(f"reads {value.shard}", "give offs only to grouped_mm, and slots only to combine")
    if call.name not in RULES:
        shard = next(value for value in call.tensors() if value.shard)
        raise wrong(f"is not known to be right on a shard, and {shard.name} is one")
    return RULES[call.name](call)


def _elementwise(call: Call) -> Shard | None:
    return call.follow((value, call.aligned(value)) for value in call.tensors())


def _drawn(shard: Shard | None) -> Shard | None:
    if shard and shard.content is Content.ROWS:
        message = "draws random numbers for the rows of this rank's experts, so the ranks' generators would part"
        raise wrong(message, "draw before dispatch, or after combine")
    return shard


def _along(call: Call) -> Shard | None:
    """It keeps the rank, and mixes the positions along some axes."""
    mixed = call.axes("dims" if "dims" in call.arguments else "dim")
    return call.follow([(call.input, [None if axis in mixed else axis for axis in range(call.input.type.rank)])])


def _reduction(call: Call) -> Shard | None:
    if "other" in call.arguments:  # max and min of two tensors.
        return _elementwise(call)
    rank = call.input.type.rank
    reduced = call.axes() if "dim" in call.arguments else set(range(rank))
    kept = [axis for axis in range(rank) if axis not in reduced or call.result.rank == rank]
    axes = [None if axis in reduced else kept.index(axis) for axis in range(rank)]
    return call.follow([(call.input, axes)], "picks from" if call.name in ("select", "unbind") else "reduces")


def _squeeze(call: Call) -> Shard | None:
    named, shape = call.axes(), call.input.type.shape
    kept = [axis for axis, size in enumerate(shape) if size != 1 or axis not in named]
    if len(kept) != call.result.rank:
        raise wrong("drops an axis whose size is known only from a constraint", "index that axis with 0")
    return _from_axes(call, kept)


def _from_axes(call: Call, sources: Iterable[int | None]) -> Shard | None:
    """`sources` has the input's axis for each of the result's."""
    found = {source: axis for axis, source in enumerate(sources)}
    return call.follow([(call.input, [found.get(axis) for axis in range(call.input.type.rank)])])


def _unsqueeze(call: Call) -> Shard | None:
    sources: list[int | None] = [*range(call.input.type.rank)]
    sources.insert(call.arguments["dim"] % call.result.rank, None)
    return _from_axes(call, sources)


def _transpose(call: Call) -> Shard | None:
    (first,), (second,) = call.axes("dim0"), call.axes("dim1")
    return _from_axes(call, ({first: second, second: first}.get(axis, axis) for axis in range(call.result.rank)))


def _movedim(call: Call) -> Shard | None:
    (source,), (destination,) = call.axes("source"), call.axes("destination")
    sources = [axis for axis in range(call.result.rank) if axis != source]
    return _from_axes(call, [*sources[:destination], source, *sources[destination:]])


def _repeat_interleave(call: Call) -> Shard | None:
    """A rank repeats its own heads, which is how grouped attention is written out."""
    shard = call.input.shard
    is_plain = shard and shard.content is Content.FEATURES and type(call.arguments["repeats"]) is int
    return shard if is_plain and call.arguments["dim"] is not None else _along(call)


def _last_axes(count: Callable[[Call], int], verb: str = "works across") -> Rule:
    return lambda call: call.follow([(call.input, call.aligned(call.input, count(call)))], verb)


def _size(call: Call) -> None:
    """A size that is fixed was folded into the formula, so this one is read as the model runs."""
    if call.input.shard and call.input.shard.axis in (call.axes() if call.name == "size" else [call.input.shard.axis]):
        raise wrong(f"measures the split axis of {call.input.name}", "take the size from a tensor that is whole")


def _labelled(call: Call, labels: Iterable[tuple[Value, str]], result: str) -> Shard | None:
    """As einsum reads its equation."""

    def spelled_out(text: str, rank: int) -> list[str | int]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    axes = {label: axis for axis, label in enumerate(spelled_out(result, call.result.rank))}
    pairs = ((value, [axes.get(label) for label in spelled_out(text, value.type.rank)]) for value, text in labels)
    return call.follow(pairs, "sums over")


def _matmul(call: Call) -> Shard | None:
    left, right = call.tensors()
    rows, columns = "i" * (left.type.rank > 1), "j" * (right.type.rank > 1)
    return _labelled(call, [(left, f"...{rows}k"), (right, f"...k{columns}")], f"...{rows}{columns}")


def _linear(call: Call) -> Shard | None:
    if call.arguments["weight"].type.rank != 2:
        return call.follow([])
    tensor, weight, *bias = call.tensors()
    labels = [(tensor, "...k"), (weight, "jk"), *((each, "...j" if each.type.rank else "") for each in bias)]
    return _labelled(call, labels, "...j")


def _embedding(call: Call) -> Shard | None:
    indices, table = call.tensors()
    return call.follow([(indices, [None] * indices.type.rank), (table, [None, call.result.rank - 1])], "picks from")


def _einsum(call: Call) -> Shard | None:
    operands, arrow, result = call.arguments["equation"].replace(" ", "").partition("->")
    if not arrow:
        raise wrong("has no -> in its equation", "write out the result's axes")
    return _labelled(call, zip(call.tensors(), operands.split(","), strict=True), result)


def _attention(call: Call) -> Shard | None:
    def axes() -> Iterator[tuple[Value, Axes]]:
        for name, value in call.arguments.items():
            if isinstance(value, Value):
                yield value, _ATTENTION_AXES.get(name) or call.aligned(value, 2)

    shard = call.follow(axes(), "attends across")
    for noun, name in zip(HEADS, ("query", "key"), strict=True):
        value = call.arguments[name]
        if value.shard and value.shard.axis == value.type.rank - 3 and value.shard.content is Content.FEATURES:
            count = value.type.shape[-3] // value.shard.parts
            if (count, HEADS[0]) not in call.counts:
                call.counts.append((count, noun))
    return _drawn(shard) if call.arguments["dropout_p"] else shard


def _rope(call: Call) -> Shard | None:
    x, *tables = call.tensors()
    if not tables:
        return call.follow([(x, call.aligned(x, 2))], "rotates across")
    skips_heads = (tables[0].type.rank, x.type.rank) == (3, 4)
    pairs = [(table, [0, 2, None] if skips_heads else call.aligned(table, 1)) for table in tables]
    return call.follow([(x, call.aligned(x, 1)), *pairs], "rotates across")


_ELEMENTWISE = {each.name for family in (arithmetic.FAMILY, pointwise.MATHS) for each in family.functions}

_TABLE: dict[str, Rule] = {
    " ".join(_ELEMENTWISE): _elementwise,
    "relu relu6 silu mish selu logsigmoid hardsigmoid hardswish softsign tanhshrink gelu leaky_relu": _elementwise,
    "elu celu softplus hardtanh softshrink hardshrink threshold masked_fill expand_as": _elementwise,
    "float double half bfloat16 int long bool detach clone contiguous zeros_like ones_like full_like": _elementwise,
    "dropout bernoulli rand_like randn_like": lambda call: _drawn(_elementwise(call)),
    "to type_as": lambda call: call.input.shard,
    "new_zeros new_ones new_full": lambda call: None,
    "softmax softmin log_softmax normalize cumsum cumprod logcumsumexp cummax cummin diff": _along,
    "topk sort argsort flip roll narrow index_select": _along,
    "sum mean prod var std amax amin argmax argmin any all max min logsumexp norm select unbind": _reduction,
    "layer_norm rms_norm": _last_axes(lambda call: len(call.arguments["normalized_shape"]), "normalises over"),
    "tril triu": _last_axes(lambda call: 2),
    "pad": _last_axes(lambda call: len(call.arguments["pad"]) // 2, "pads"),
    "size len numel": _size,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose swapaxes": _transpose,
    "t": lambda call: _from_axes(call, reversed(range(call.result.rank))),
    "permute": lambda call: _from_axes(call, (axis % call.result.rank for axis in call.arguments["dims"])),
    "movedim": _movedim,
    "repeat_interleave": _repeat_interleave,
    "reshape view": reshaping.reshape,
    "flatten": reshaping.flatten,
    "unflatten": reshaping.unflatten,
    "expand broadcast_to": reshaping.expand,
    "chunk glu": reshaping.chunk,
    "split": reshaping.split,
    "cat concat": reshaping.cat,
    "stack": reshaping.stack,
    "matmul mm bmm": _matmul,
    "linear": _linear,
    "einsum": _einsum,
    "embedding": _embedding,
    "attention scaled_dot_product_attention": _attention,
    "rope": _rope,
}

RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
