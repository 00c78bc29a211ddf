"""Contracts: checks the shapes and dtypes that a spec declares, and binds the size names in them."""

import keyword
import unicodedata
from collections.abc import Sequence

from modelkiln.syntax import DEFAULT_INPUT
from modelkiln_service.analysis.context import AlreadyReported
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.code import asciify
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.plan.model import Ref, SizeOf
from modelkiln_service.shapes import DType, Size, Symbolic, TensorType
from modelkiln_service.shapes.domains import LARGEST
from modelkiln_service.shapes.dtypes import DTYPE_NAMES, Category
from modelkiln_service.spec.model import UNREADABLE_SIZE, Block, Contract, Input
from modelkiln_service.spec.respelling import respelled

ANY_SIZE = "_"
ANY_AXES = "..."

_CLASSES = {"floating": Category.FLOATING, "integer": Category.INTEGER}
_DEFAULT_INPUTS = (Input(name=DEFAULT_INPUT),)

Dim = Size | str


def check(contract: Contract, tensor: TensorType, ref: Ref, scope: Scope) -> str | None:
    """Why the tensor breaks the contract, if it does. Size names that are new are bound to it."""
    wanted = _dtype(contract, scope)
    if wanted is not None and wanted is not tensor.dtype and wanted is not tensor.dtype.category:
        return f"its dtype is not {wanted if isinstance(wanted, DType) else wanted.name.lower()}"
    if contract.shape is None:
        return None
    dims = _dims(contract, scope)
    axes: Sequence[int] = range(len(dims))
    if ANY_AXES in dims:
        gap = dims.index(ANY_AXES)
        dims.pop(gap)
        if tensor.rank < len(dims):
            return f"it has fewer than {len(dims)} axes"
        axes = [*range(gap), *range(gap - len(dims), 0)]
    elif tensor.rank != len(dims):
        return f"it has {tensor.rank} ax{'i' if tensor.rank == 1 else 'e'}s, not {len(dims)}"
    # Names come first, so that `[$(2 * D), D]` works.
    for dim, axis in sorted(zip(dims, axes, strict=True), key=lambda pair: _is_computed(pair[0])):
        actual = tensor.shape[axis]
        expected = _size(dim, scope)
        if isinstance(dim, str) and dim != ANY_SIZE and not _is_computed(dim):
            scope.sizes.setdefault(dim, actual if expected is None else expected)
            if not tensor.optional:
                scope.size_sources.setdefault(dim, SizeOf(ref, axis, dim))
        if expected is not None and not scope.constraints.equal(expected, actual):
            named = f"{dim} is {expected}" if str(dim) != str(expected) else f"it should be {expected}"
            return f"axis {axis} is {scope.constraints.simplify(actual)}, and {named}"
    return None


def mark_unbound(contract: Contract, scope: Scope) -> None:
    """Records that a contract's size names will never be bound, so that their uses get no diagnostics."""
    scope.unknown_sizes.update(size_names(contract))


def size_names(contract: Contract) -> list[str]:
    dims = contract.shape if isinstance(contract.shape, tuple) else ()
    return [dim for dim in dims if isinstance(dim, str) and dim != ANY_SIZE and dim.isidentifier()]


def conversion_hint(contract: Contract, tensor: TensorType, scope: Scope) -> str:
    """How to fix a tensor's dtype, if that is what breaks the contract."""
    wanted = _dtype(contract, scope)
    if wanted in (None, tensor.dtype, tensor.dtype.category):
        return ""
    dtype = wanted if isinstance(wanted, DType) else "int64" if wanted is Category.INTEGER else "float32"
    return f"convert it in a formula, with to(..., {dtype}), or take the dtype out of the contract"


def most_general(contract: Contract, name: str, scope: Scope, default: DType, extra_axes: int = 0) -> TensorType:
    """The type that a contract allows, with a new symbol for each size that it leaves open."""
    dims = _dims(contract, scope)
    if ANY_AXES in dims:
        gap = dims.index(ANY_AXES)
        dims[gap : gap + 1] = [ANY_SIZE] * extra_axes
    shape: dict[int, Size] = {}
    for axis, dim in sorted(enumerate(dims), key=lambda pair: _is_computed(pair[1])):
        size = _size(dim, scope)
        if size is None:
            stem = f"{asciify(name).lstrip('0123456789') or 'input'}_{axis}" if dim == ANY_SIZE else str(dim)
            size = scope.constraints.fresh(stem, object())
            if dim != ANY_SIZE:
                scope.sizes[stem] = size
        elif not scope.constraints.at_least(size, 1):
            raise _malformed(f"{dim} is never positive")
        shape[axis] = size
    wanted = _dtype(contract, scope)
    dtype = wanted if isinstance(wanted, DType) else DType.INT64 if wanted is Category.INTEGER else default
    return TensorType(tuple(shape[axis] for axis in range(len(dims))), dtype)


def has_fixed_rank(contract: Contract, scope: Scope) -> bool:
    return contract.shape is not None and ANY_AXES not in _dims(contract, scope)


def _is_computed(dim: Dim) -> bool:
    return isinstance(dim, str) and dim.startswith("$")


def _dims(contract: Contract, scope: Scope) -> list[Dim]:
    written = contract.shape
    if isinstance(written, tuple) and UNREADABLE_SIZE in written:
        raise AlreadyReported
    dims = scope.resolve(written) if isinstance(written, str) else written
    if not isinstance(dims, list | tuple):
        raise _malformed(f"{dims!r:.80} is not a list")
    if dims.count(ANY_AXES) > 1:
        raise _malformed("`...` may stand only once")
    if len(dims) > 64:
        raise _malformed("a tensor has at most 64 axes")
    return list(dims)


def _size_hint(written: str) -> str:
    if written.isdecimal():
        return "remove the quotes"
    if (number := respelled(written)).isdecimal():
        return f"write {number}"
    is_open = written.casefold() in ("none", "null", "?", "*")
    return "name a size that varies, such as B" if is_open else "write arithmetic as $(...)"


def _size(dim: object, scope: Scope) -> Size | None:
    """None where the size is open."""
    if isinstance(dim, str) and not _is_computed(dim):
        if not _is_size_name(dim):
            raise _malformed(f"{dim!r:.80} is not a size name", _size_hint(dim))
        if dim not in scope.params:
            return scope.sizes.get(dim)
        dim = f"${dim}"
    size = scope.resolve(dim)
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if isinstance(size, Symbolic) or (type(size) is int and 0 < size < LARGEST):
        return size
    raise _malformed(f"{size!r:.80} is not a positive size", "write a name, such as B, for a size that may vary")


def _is_size_name(name: str) -> bool:
    """Whether it can stand in a size that is a Python expression."""
    is_taken = keyword.iskeyword(name) or name in ("min", "max")
    return name.isidentifier() and not is_taken and len(name) <= 64 and unicodedata.is_normalized("NFKC", name)


def _dtype(contract: Contract, scope: Scope) -> DType | Category | None:
    if contract.dtype is None:
        return None
    name = str(scope.resolve(contract.dtype)).removeprefix("torch.")
    known = DTYPE_NAMES | _CLASSES
    if name not in known:
        raise Problem(Code.INVALID_VALUE, f"has the unknown dtype {name:.80}", suggest(name, [*DType, *_CLASSES]))
    return known[name]


def _malformed(reason: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_VALUE, f"has a shape in which {reason}", hint)


def inputs_of(block: Block) -> Sequence[Input]:
    return block.inputs or _DEFAULT_INPUTS
