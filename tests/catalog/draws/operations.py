"""Draws of tensor operations, state and distances."""

import math

from tests.catalog.case import Case
from tests.catalog.draws.dice import broadcastable, draws


def axis(dice, shape, extra=0):
    rank = max(len(shape) + extra, 1)
    return dice.int(-rank, rank - 1)


@draws("Flatten|Transpose|Squeeze|Unsqueeze|Permute")
def rearrangement(name, dice):
    shape = dice.shape(0 if dice.chance(10) else 2, 4, high=3)
    order = sorted(range(len(shape)), key=lambda _: dice.int(0, 9))
    params = {
        "Flatten": lambda: dice.some(start_dim=axis(dice, shape), end_dim=axis(dice, shape)),
        "Transpose": lambda: dice.some(dim0=axis(dice, shape), dim1=axis(dice, shape)),
        "Squeeze": lambda: dice.some(dim=(axis(dice, shape), order[:2])),
        "Unsqueeze": lambda: {"dim": axis(dice, shape, 1)},
        "Permute": lambda: {"dims": [dim - len(shape) * dice.chance(20) for dim in order]},
    }[name]()
    return Case(name, params, {"input": shape})


@draws("Reshape|View|Unflatten")
def reshape(name, dice):
    sizes = dice.shape(2, 4, high=4)
    cut, free = dice.int(1, len(sizes) - 1), dice.int(0, len(sizes))
    target = [-1 if index == free else size for index, size in enumerate(sizes)]
    if name == "Unflatten":
        return Case(name, {"dim": dice.pick(1, -2), "unflattened_size": target}, {"input": [2, math.prod(sizes), 3]})
    return Case(name, {"shape": target}, {"input": [math.prod(sizes[cut:]), math.prod(sizes[:cut])]})


@draws("Split")
def split(name, dice):
    shape, sections = dice.shape(1, 3), dice.shape(2, 3, high=3)
    dim = axis(dice, shape)
    shape[dim] = sum(sections)
    params = {"dim": dim} | dice.pick({}, {"split_size_or_sections": dice.pick(sections, sections[0])})
    return Case(name, params, {"input": shape}, reads=dice.subset("0", "1", "2") or ("0",))


@draws("Add|Subtract|Multiply|Divide|Concat|Stack")
def merge(name, dice):
    shape, ports = dice.shape(1, 3), [str(port) for port in range(dice.pick(2, 2, 3, 1))]
    dtypes = {
        port: dice.pick("int64", "uint8", "int8", "bool", "float16", "float64") for port in ports if dice.chance(15)
    }
    if name == "Stack":
        return Case(name, dice.some(dim=axis(dice, shape, 1)), dict.fromkeys(ports, shape), dtypes)
    if name == "Concat":
        dim = axis(dice, shape)
        shapes = {port: [dice.int(1, 4) if i == dim % len(shape) else n for i, n in enumerate(shape)] for port in ports}
        return Case(name, {} if dim == -1 else {"dim": dim}, shapes, dtypes)
    return Case(name, {}, {port: broadcastable(dice, shape) for port in ports}, dtypes)


@draws("Parameter|Buffer")
def state(name, dice):
    dtype = dice.some(dtype=("float32", "half", *(("int64", "bool") if name == "Buffer" else ())))
    return Case(name, {"shape": dice.pick(dice.shape(0, 3), 4)} | dtype, {})


@draws("CosineSimilarity|PairwiseDistance")
def distance(name, dice):
    shape = dice.shape(1, 3)
    options = {"dim": axis(dice, shape)} if name == "CosineSimilarity" else {"p": (1, 3), "keepdim": True}
    return Case(name, dice.some(eps=1e-3, **options), {"x1": shape, "x2": broadcastable(dice, shape)})
