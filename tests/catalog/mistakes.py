"""Ways to spoil a case, and to free its sizes. Whether the result is still valid is for torch to say."""

import re

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
INPUT_SIZE = re.compile(
    r"in[12]?_(features|channels)|num_(features|channels)|normalized_shape|input_size|embed_dim|d_model"
)


def spoil(case, dice):
    ways = [_misspell_a_param]
    ways += [_change_a_param] * 4 + [_drop_a_param, _mistype_a_param] if case.params else []
    ways += [_resize, _resize, _change_rank, _change_rank, _change_dtype, _change_dtype] if case.shapes else []
    ways += [_drop_an_input] if len(case.shapes) > 1 and "0" not in case.shapes else []
    return dice.pick(*ways)(case.but(left_out=()), dice)


def _misspell_a_param(case, dice):
    return case.but(params=case.params | {dice.pick("bais", "size_", "Dim"): 1})


def _drop_an_input(case, dice):
    dropped = dice.pick(*case.shapes)
    return case.but(shapes={port: shape for port, shape in case.shapes.items() if port != dropped})


def _drop_a_param(case, dice):
    dropped = dice.pick(*(name for name in case.params if not INPUT_SIZE.fullmatch(name)), None)
    return case.but(params={name: value for name, value in case.params.items() if name != dropped})


def _change_a_param(case, dice):
    name = dice.pick(*case.params)
    return case.but(params=case.params | {name: _changed(case.params[name], dice)})


def _mistype_a_param(case, dice):
    name = dice.pick(*case.params)
    value = case.params[name]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return case
    return case.but(params=case.params | {name: dice.pick([value], "two", 1.3)}, mistyped=True)


def _changed(value, dice):
    if isinstance(value, bool):
        return not value
    if isinstance(value, list) and value:
        index = dice.int(0, len(value) - 1)
        altered = [*value[:index], _changed(value[index] or 0, dice), *value[index + 1 :]]
        return dice.pick(altered, altered, value[:-1], [*value, value[-1]], value[:1], value[0])
    if isinstance(value, int | float):
        return _nearby(value, dice)
    return dice.pick("other", 2, "same", "nearest", "bilinear", "sum", "batchmean")


def _nearby(number, dice):
    return dice.pick(number + 1, number - 1, number * 2, number + 5, 0, -1, -2)


def _resize(case, dice):
    port = dice.pick(*case.shapes)
    shape = list(case.shapes[port]) or [1]
    axis = dice.int(0, len(shape) - 1)
    shape[axis] = dice.pick(1, 2, shape[axis] + 1, max(shape[axis] - 1, 1), 2 * shape[axis])
    return case.but(shapes=case.shapes | {port: shape})


def _change_rank(case, dice):
    port = dice.pick(*case.shapes)
    shape = case.shapes[port]
    return case.but(
        shapes=case.shapes | {port: dice.pick(shape[1:], shape[:-1], shape[2:], [2, *shape], [*shape, 2], [1, *shape])}
    )


def _change_dtype(case, dice):
    return case.but(dtypes=case.dtypes | {dice.pick(*case.shapes): dice.pick(*DTYPES)})


def free_sizes(case, dice):
    """The case with symbols for some sizes above 1, and their values. Equal sizes share a symbol, or do not."""
    sizes, shapes = {}, {}
    for port, shape in case.shapes.items():
        shapes[port] = list(shape)
        for axis, size in enumerate(shape):
            if size > 1 and dice.chance(50) and not (port == "input" and _is_read_lazily(case.type, axis, len(shape))):
                same = [name for name, value in sizes.items() if value == size]
                name = dice.pick(*same) if same and dice.chance(70) else f"S{len(sizes)}"
                shapes[port][axis], sizes[name] = name, size
    return case.but(shapes=shapes, left_out=()), sizes


def _is_read_lazily(name, axis, rank):
    """A lazy layer needs a number here, to size its weights."""
    if not name.startswith("Lazy"):
        return False
    return axis == (rank - 1 if name == "LazyLinear" else 1 if "Batch" in name else rank - int(name[-2]) - 1)


def other_sizes(sizes, dice):
    """Values near these, at which a constraint may or may not hold."""
    return {
        name: dice.pick(1, 2, 3, size + 1, size + 2, 2 * size) if dice.chance(45) else size
        for name, size in sizes.items()
    }
