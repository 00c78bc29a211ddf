"""A device mesh as callers give it: the number of ranks along each axis, as a mapping or as "dp=8,tp=2"."""

from collections.abc import Mapping

from modelkiln.errors import InvalidRequestError

Mesh = Mapping[str, int] | str

AXES = ("dp", "tp", "pp")
_MAX_RANKS = 2**32 - 1


def read_mesh(mesh: Mesh | None) -> dict[str, int]:
    """The axes that are given. Of two sizes for one axis, the last counts."""
    if isinstance(mesh, str):
        pairs = [part.partition("=")[::2] for part in mesh.split(",")]
    elif isinstance(mesh, Mapping | None):
        pairs = list((mesh or {}).items())  # type: ignore[arg-type]
    else:
        raise InvalidRequestError(f"a mesh is a mapping or a text such as 'dp=8,tp=2', not {mesh!r:.80}")
    return dict(_axis(str(name).strip(), str(ranks).strip()) for name, ranks in pairs)


def _axis(name: str, ranks: str) -> tuple[str, int]:
    if name not in AXES:
        raise InvalidRequestError(f"a mesh has the axes {', '.join(AXES)}, as in dp=8,tp=2, and no {name!r:.80}")
    if not (ranks.isdecimal() and len(ranks) < 19 and 1 <= int(ranks) <= _MAX_RANKS):
        raise InvalidRequestError(f"the mesh's {name} must be a number of ranks, 1 or more, not {ranks!r:.80}")
    return name, int(ranks)
