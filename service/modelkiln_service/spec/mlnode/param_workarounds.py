"""Rewrites valid params that mlnode's validator rejects, and restores them on reading.

A note on the node keeps the original form. It is ignored once an edit makes the params disagree with it.
"""

from typing import Any

from modelkiln_service.spec.fields import Mapping

_SECTIONS = "split_size_or_sections"


def work_around(kind: str, params: Mapping, input_shape: tuple[int | str, ...] | None) -> tuple[Mapping, Mapping]:
    """The params to write, and the note."""
    size = params.get(_SECTIONS, 2)
    if kind == "Split" and isinstance(size, int) and input_shape:
        # mlnode runs an integer as the size of a piece, and validates it as their number. A list suits both.
        if isinstance(total := input_shape[params.get("dim", 0)], int):
            return {**params, _SECTIONS: [min(size, total - start) for start in range(0, total, size)]}, {"size": size}
    elif params.get("padding") == "same" and (padding := _same_padding(params)) is not None:
        return {**params, "padding": padding}, {"padding": "same"}
    elif kind == "Squeeze" and isinstance(params.get("dim"), list) and len(params["dim"]) == 1:
        return {"dim": params["dim"][0]}, {}
    return params, {}


def restore(params: Mapping, note: Mapping) -> Mapping:
    match note, params.get(_SECTIONS):
        case {"size": int(size)}, [*whole, int(last)] if last <= size and all(piece == size for piece in whole):
            return {**params, _SECTIONS: size}
        case {"padding": "same"}, _ if params.get("stride", 1) == 1 and (padding := _same_padding(params)) is not None:
            return {**params, "padding": "same"} if params.get("padding") == padding else params
    return params


def _same_padding(params: Mapping) -> Any:
    """None unless it is the same on both sides of each axis."""
    kernel, dilation = params.get("kernel_size"), params.get("dilation", 1)
    lengths = [len(sizes) for sizes in (kernel, dilation) if isinstance(sizes, list)]
    axes = [sizes if isinstance(sizes, list) else [sizes] * max(lengths, default=1) for sizes in (kernel, dilation)]
    pairs = list(zip(*axes, strict=False))
    if any(type(size) is not int or type(step) is not int or step * (size - 1) % 2 for size, step in pairs):
        return None
    halves = [step * (size - 1) // 2 for size, step in pairs]
    return halves if lengths else halves[0]
