"""Rewrites of the operations that reshape, join, cut and index tensors."""

from itertools import pairwise

from modelkiln_service.capture.rewrites.matching import Arguments, Rewrite
from modelkiln_service.formulas.terms import MOST_AXES

_MOST_PIECES = 64


def _at(a: Arguments, key: str) -> str:
    """The input, with a key on the axis `dim`."""
    return f"input[{':, ' * range(a.input.rank)[a.dim]}{key}]"


def _tensor_split(a: Arguments) -> str:
    cuts = a.indices_or_sections
    if isinstance(cuts, list):
        bounds = [f"indices_or_sections[{n}]" for n in range(len(cuts))]
    else:
        each, extra = divmod(int(a.input.shape[a.dim]), range(_MOST_PIECES + 1)[cuts])
        bounds = [str(n * each + min(n, extra)) for n in range(1, cuts)]
    return f"[{', '.join(_at(a, f'{start}:{stop}') for start, stop in pairwise(['', *bounds, '']))}]"


def _without_empty_vectors(a: Arguments) -> str:
    """torch's `cat` passes over a tensor of shape [0], which is how a cache starts."""
    kept = [f"tensors[{n}]" for n, each in enumerate(a.tensors) if each.shape != (0,)]
    return f"cat([{', '.join(kept)}], dim)" if len(kept) != 1 else kept[0]


def _moved(a: Arguments) -> str:
    axes = range(a.input.rank)
    placed = {axes[to]: axes[source] for source, to in zip(a.source, a.destination, strict=True)}
    others = [axis for axis in axes if axis not in placed.values()]
    return f"permute(input, {[placed[axis] if axis in placed else others.pop(0) for axis in axes]})"


def _at_least(a: Arguments) -> str:
    wanted, rank = int(a.name[-2]), a.input.rank
    keys = {(3, 1): "None, :, None", (3, 2): "..., None"}.get((wanted, rank), ", ".join(["None"] * (wanted - rank)))
    return f"input[{keys}]" if rank < wanted else "input"


def _broadcast_gather(a: Arguments) -> str:
    axis, pairs = range(a.input.rank)[a.dim], list(enumerate(zip(a.input.shape, a.indices.shape, strict=True)))

    def expanded(name: str, other: str, side: int) -> str:
        grows = [n != axis and sizes[side] == 1 != sizes[1 - side] for n, sizes in pairs]
        sizes = [f"size({other}, {n})" if each else "-1" for n, each in enumerate(grows)]
        return f"expand({name}, {', '.join(sizes)})" if any(grows) else name

    # torch takes negative indices here, and not in gather.
    return f"gather({expanded('input', 'indices', 0)}, dim, {expanded('indices', 'input', 1)} % size(input, dim))"


def _broadcast(a: Arguments) -> str:
    sizes: dict[int, str] = {}
    for n, each in enumerate(a.tensors):
        for axis in range(-each.rank, 0):
            if sizes.get(axis, "1") == "1":
                sizes[axis] = "1" if each.shape[axis] == 1 else f"size(tensors[{n}], {axis})"
    shape = ", ".join(sizes[axis] for axis in sorted(sizes))
    return f"[{', '.join(f'expand(tensors[{n}], [{shape}])' for n in range(len(a.tensors)))}]"


def _all_have_rank(a: Arguments, low: int, high: int = MOST_AXES) -> bool:
    return all(low <= each.rank <= high for each in a.tensors)


_SHAPES = (
    Rewrite(
        "T H", "input", lambda a: "t(input)" if a.input.rank < 3 else f"permute(input, {[*range(a.input.rank)][::-1]})"
    ),
    Rewrite("mT mH adjoint", "input", "transpose(input, -2, -1)"),
    Rewrite("ravel", "input", "flatten(input)"),
    Rewrite(
        "view reshape", "input, *size", "type_as(zeros(size), input)", when=lambda a: 0 in a.size and -1 not in a.size
    ),
    Rewrite("view", "input, *, size", "view(input, size)"),
    Rewrite("tile", "input, *, dims", "tile(input, dims)"),
    Rewrite("movedim", "input, source, destination", _moved),
    Rewrite("atleast_1d atleast_2d atleast_3d", "input", _at_least),
    Rewrite("broadcast_tensors", "*tensors", _broadcast, when=lambda a: len(a.tensors) <= _MOST_PIECES),
    Rewrite("fliplr", "input", "flip(input, 1)"),
    Rewrite("flipud", "input", "flip(input, 0)"),
    Rewrite(
        "repeat_interleave",
        "input, repeats, dim=None, *, output_size: ... = None",
        "repeat_interleave(input, repeats, dim=dim)",
    ),
    Rewrite("split", "input, split_size, dim=0", "split(input, split_size, dim=dim)"),
    Rewrite("tensor_split", "input, indices_or_sections, dim: ... = 0", _tensor_split),
    Rewrite(
        "cat",
        "tensors, dim: ... = 0",
        _without_empty_vectors,
        when=lambda a: (
            len({each.dtype for each in a.tensors}) == 1
            and (len(a.tensors) == 1 or (0,) in [each.shape for each in a.tensors])
        ),
    ),
    Rewrite("hstack", "tensors", "cat(tensors)", when=lambda a: _all_have_rank(a, 1, 1)),
    Rewrite("hstack column_stack", "tensors", "cat(tensors, 1)", when=lambda a: _all_have_rank(a, 2)),
    Rewrite("column_stack", "tensors", "stack(tensors, 1)", when=lambda a: _all_have_rank(a, 1, 1)),
    Rewrite("vstack row_stack", "tensors", "stack(tensors)", when=lambda a: _all_have_rank(a, 1, 1)),
    Rewrite("vstack row_stack", "tensors", "cat(tensors)", when=lambda a: _all_have_rank(a, 2)),
    Rewrite("dstack", "tensors", "stack(tensors, 2)", when=lambda a: _all_have_rank(a, 2, 2)),
    Rewrite("dstack", "tensors", "cat(tensors, 2)", when=lambda a: _all_have_rank(a, 3)),
    Rewrite(
        "diff",
        "input, n=1, dim=-1, prepend=None, append=None",
        "diff(input, n=n, dim=dim)",
        "diff(cat([prepend, input], dim), n=n, dim=dim)",
        "diff(cat([input, append], dim), n=n, dim=dim)",
        "diff(cat([prepend, input, append], dim), n=n, dim=dim)",
    ),
)

_INDEXING = (
    Rewrite(
        "masked_fill",
        "input, mask, value",
        "masked_fill(input, mask, type_as(value, input))",
        when=lambda a: a.value.dtype is not a.input.dtype,
    ),
    Rewrite("take", "input, index", "flatten(input)[index]"),
    Rewrite("take_along_dim", "input, indices, dim", _broadcast_gather),
    Rewrite("index_copy", "input, dim, index, source", lambda a: f"assign({_at(a, 'index')}, source)"),
    Rewrite("index_fill", "input, dim, index, value", lambda a: f"assign({_at(a, 'index')}, value)"),
    Rewrite(
        "index_put",
        "input, indices, values, accumulate=False",
        lambda a: f"assign(input[{', '.join(f'indices[{n}]' for n in range(len(a.indices))) or '()'}], values)",
    ),
    Rewrite("select_scatter", "input, src, dim, index", lambda a: f"assign({_at(a, 'index')}, src)"),
    Rewrite(
        "slice_scatter",
        "input, src, dim: ... = 0, start=None, end=None, step=1",
        lambda a: f"assign({_at(a, 'start:end:step')}, src)",
    ),
)

REWRITES = (*_SHAPES, *_INDEXING)
