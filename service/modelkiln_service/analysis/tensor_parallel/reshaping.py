"""Placement rules of the functions that change a shape, where a written size is the whole model's and not a shard's."""

import math
from typing import Any

from modelkiln_service.analysis.tensor_parallel.placement import Axes, Call, Content, Shard, Value, wrong
from modelkiln_service.formulas.subscripts import without_ellipsis
from modelkiln_service.shapes import Shape, Size, format_shape
from modelkiln_service.shapes.sizes import divide_exactly

_PARTS_HINT = "if it is a fused projection of equal parts, give its style `parts`; if not, use `gathered_columns`"


def reshape(call: Call) -> Shard:
    return _reshaped(call, _free_axis(call, call.arguments["shape"]))


def unflatten(call: Call) -> Shard:
    axis, (dim,), sizes = _split_axis(call), call.axes(), call.arguments["sizes"]
    if dim == axis:
        named = call.arguments.get("split")
        return _reshaped(call, axis + (_free_axis(call, sizes) if named is None else named))
    return _moved(call, axis + (len(sizes) - 1) * (dim < axis))


def flatten(call: Call) -> Shard:
    axis, (start,), (end,) = _split_axis(call), call.axes("start_dim"), call.axes("end_dim")
    return _reshaped(call, start) if start <= axis <= end else _moved(call, axis - (end - start) * (end < axis))


def expand(call: Call) -> Shard | None:
    axis = _split_axis(call) - call.input.type.rank
    if (size := call.arguments["size"][axis]) != -1:
        raise wrong(f"writes the split axis as {size}, which is its size on all ranks together", "write -1 there")
    return _moved(call, axis + call.result.rank)


def chunk(call: Call) -> Shard:
    """Also `glu`, which takes two chunks."""
    shard, chunks = _shard(call), call.arguments.get("chunks", 2)
    if shard.axis not in call.axes():
        return shard
    if shard.parts % chunks:
        message = f"cuts the split axis of {call.input.name} in {chunks}, so each rank would cut up its own share"
        raise wrong(message, _PARTS_HINT)
    return shard._replace(parts=shard.parts // chunks)


def split(call: Call) -> Shard:
    if (shard := _shard(call)).axis in call.axes():
        hint = "give its projection's style `parts` and use chunk, or make it `gathered_columns`"
        raise wrong(f"cuts the split axis of {call.input.name} by sizes that are the whole model's", hint)
    return shard


def cat(call: Call) -> Shard | None:
    tensors, (dim,) = list(call.tensors()), call.axes()
    if not any(each.shard and each.shard.axis == dim for each in tensors):
        return _joined(call, [*range(call.result.rank)])
    shards = [each.shard for each in tensors if each.shard and each.shard == Shard(dim, each.shard.parts)]
    if len(shards) < len(tensors):
        raise wrong("joins a shard along its split axis with a tensor that is not split alike")
    if len({each.type.shape[dim] // shard.parts for each, shard in zip(tensors, shards, strict=True)}) > 1:
        raise wrong("joins shards of unequal sizes along the split axis")
    return Shard(dim, sum(shard.parts for shard in shards))


def stack(call: Call) -> Shard | None:
    added = call.arguments["dim"] % call.result.rank
    return _joined(call, [axis for axis in range(call.result.rank) if axis != added])


def index(value: Value, keys: list[Any]) -> Shard:
    """`value[keys]`. A key is as a shape rule sees it."""
    assert value.shard
    keys = without_ellipsis(keys, value.type)
    if any(isinstance(key, Value | list) for key in keys):
        raise wrong(f"looks up positions in the shard {value.name}", "use index_select, on an axis that is not split")
    places = [place for place, key in enumerate(keys) if key is not None]
    place = places[value.shard.axis] if value.shard.axis < len(places) else None
    if place is not None and keys[place] != slice(None):
        raise wrong(f"indexes axis {value.shard.axis} of {value.name}, of which a rank has only its share", _PARTS_HINT)
    shift = sum(1 if key is None else 0 if isinstance(key, slice) else -1 for key in keys[:place])
    return value.shard._replace(axis=value.shard.axis + shift)


def _joined(call: Call, axes: Axes) -> Shard | None:
    return call.follow((each, axes) for each in call.tensors())


def _shard(call: Call) -> Shard:
    assert call.input.shard
    return call.input.shard


def _split_axis(call: Call) -> int:
    return _shard(call).axis


def _moved(call: Call, axis: int) -> Shard:
    return _shard(call)._replace(axis=axis)


def _free_axis(call: Call, sizes: list[Any]) -> int:
    if -1 not in sizes:
        message = f"gives the shard {call.input.name} the sizes {format_shape(sizes)}, which are the whole model's"
        raise wrong(message, "write -1 for the size that is split, as in [B, T, -1] or [-1, head_dim], or use flatten")
    return list(sizes).index(-1)


def _reshaped(call: Call, axis: int) -> Shard:
    """The result is split on `axis` if that holds the step from one rank's elements to the next's."""
    shard, before, after = _shard(call), call.input.type.shape, call.result.shape
    if 0 in after:
        raise wrong(f"reshapes {call.input.name}, which is empty")
    parts = divide_exactly(math.prod(before[: shard.axis]) * shard.parts, math.prod(after[:axis]))
    size = after[axis]
    if shard.content is not Content.FEATURES:
        if parts != 1 or size != before[shard.axis]:
            raise wrong(f"reshapes axis {shard.axis} of {call.input.name}, which is {shard}", "leave that axis alone")
        return _moved(call, axis)
    if parts is not None and not (isinstance(parts, int) and isinstance(size, int)):
        raise wrong(f"merges the split axis of {call.input.name} with a size that varies", "keep those axes apart")
    if not (isinstance(parts, int) and isinstance(size, int) and parts and size % parts == 0):
        message = f"has the fixed size {_size_at_split(before, shard, after)} where the split falls"
        hint = f"write -1 for the number of heads, as in [-1, head_dim]; {_PARTS_HINT}"
        raise wrong(f"{message}, so the ranks would divide the axis of the -1 instead", hint)
    call.counts.append((size // parts, "groups of features"))
    return Shard(axis, parts)


def _size_at_split(before: Shape, shard: Shard, after: Shape) -> Size:
    """The first size of the result that reaches into what the ranks divide."""
    outer = math.prod(before[: shard.axis]) * shard.parts
    reaching = (size for end, size in enumerate(after, 1) if divide_exactly(outer, math.prod(after[:end])) is None)
    return next(reaching, after[-1])
