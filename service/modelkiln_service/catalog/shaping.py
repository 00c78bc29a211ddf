"""Operations that rearrange or cut one tensor. Axes count the batch as 0, and may be negative."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Function
from modelkiln_service.catalog.component import Call, Component, InferContext, Layout
from modelkiln_service.catalog.params import MAX_PARTS, Axes, Integer, integer, listed, one_or_listed
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.shapes import Size, TensorType, checks
from modelkiln_service.shapes.rules import layout


def _method(call: Call, name: str, *arguments: object, **keywords: object) -> Expr:
    return code.call(code.attribute(call.inputs["input"], name), arguments, keywords)


class Flatten(Function):
    """Merges the axes from `start_dim` to `end_dim`."""

    start_dim: Integer = 1
    end_dim: Integer = -1

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": layout.flatten(context, self.start_dim, self.end_dim)}

    def call(self, call: Call) -> Expr:
        return _method(call, "flatten", self.start_dim, *([] if self.end_dim == -1 else [self.end_dim]))


class Unflatten(Function):
    """Expands one axis into several. One of their sizes may be -1."""

    dim: Integer
    unflattened_size: Annotated[tuple[int, ...], listed(integer(-1))]

    def conflicts(self) -> Iterator[Problem]:
        if not self.unflattened_size:
            yield self.refuse("unflattened_size", "which names no size", "use Squeeze to drop an axis")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_rank(context, "..., features")
        shape, axis = tensor.shape, context.axis(self.dim, tensor.rank)
        try:
            sizes = context.reshape(shape[axis : axis + 1], self.unflattened_size, param="unflattened_size")
        except Problem as problem:
            problem.hint = f"the sizes must multiply to that of axis {axis}"
            raise
        return {"output": tensor.with_shape((*shape[:axis], *sizes, *shape[axis + 1 :]))}

    def call(self, call: Call) -> Expr:
        return _method(call, "unflatten", self.dim, self.unflattened_size)


class Reshape(Function):
    """The same values in another shape, batch axis included. One size may be -1."""

    shape: Annotated[tuple[int, ...], listed(integer(-1), bare=True)]

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        shape = params.get("shape")
        if isinstance(shape, list | tuple) and any(isinstance(size, str) and size.isidentifier() for size in shape):
            hint = "write -1 for one size that varies, or use a formula, which can name sizes: reshape(x, [B, T, -1])"
            message = f"has shape {list(shape)!r:.80}, which should be a list of integers"
            raise Problems([Problem(Code.INVALID_PARAM, message, hint, "shape")])
        return super().configure(params)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = context.inputs["input"]
        return {"output": tensor.with_shape(context.reshape(tensor.shape, self.shape))}

    def call(self, call: Call) -> Expr:
        return _method(call, "reshape", list(self.shape))


class View(Reshape):
    """Reshape, by another name. It copies where torch's `view` would fail."""

    def canonical(self) -> Component:
        return Reshape.configure(dict(self))


class Permute(Function):
    """Puts all axes in a new order."""

    dims: Axes

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": layout.permute(context, self.dims)}

    def call(self, call: Call) -> Expr:
        return _method(call, "permute", list(self.dims))


class Transpose(Function):
    """Swaps two axes."""

    dim0: Integer = 0
    dim1: Integer = 1

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": layout.transpose(context, self.dim0, self.dim1)}

    def call(self, call: Call) -> Expr:
        return _method(call, "transpose", self.dim0, self.dim1)


class Squeeze(Function):
    """Drops axes of size 1: those in `dim`, or all. A symbolic axis stays, whatever its size at run time."""

    dim: Axes | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = context.inputs["input"]
        named = range(tensor.rank) if self.dim is None else [context.axis(dim, tensor.rank) for dim in self.dim]
        if len(set(named)) < len(named):
            raise self.refuse("dim", "which names an axis twice", "list each axis once")
        sizes = dict(enumerate(map(context.constraints.simplify, tensor.shape)))
        context.filled["dim"] = dropped = tuple(axis for axis, size in sizes.items() if axis in named and size == 1)
        for axis in () if self.dim is None else named:
            if sizes.get(axis, 1) != 1:
                message = f"keeps axis {axis}, whose size is {sizes[axis]}"
                checks.warn(context, "dim", message, "only a size of 1 is dropped")
        return {"output": tensor.with_shape(size for axis, size in enumerate(tensor.shape) if axis not in dropped)}

    def call(self, call: Call) -> Expr:
        if not self.dim:
            return call.inputs["input"]
        return _method(call, "squeeze", self.dim[0] if len(self.dim) == 1 else self.dim)


class Unsqueeze(Function):
    """Inserts an axis of size 1."""

    dim: Integer

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": layout.unsqueeze(context, self.dim)}

    def call(self, call: Call) -> Expr:
        return _method(call, "unsqueeze", self.dim)


class Split(Function):
    """Cuts an axis into pieces, the ports `0`, `1` and so on. An integer is each piece's size, and a list gives all.

    On a symbolic axis, the pieces that are read must exist, and any after them are dropped.
    """

    output_ports = ("0", "1", "...")
    has_default_output = False

    split_size_or_sections: Annotated[int | tuple[int, ...], one_or_listed(integer(1), most=MAX_PARTS)] = 2
    dim: Integer = 0

    def _all_pieces(self, size: Size) -> int | None:
        """How many pieces there are, if that is fixed and few enough for each to have a port."""
        sections = self.split_size_or_sections
        if isinstance(sections, tuple):
            return len(sections)
        return -(-size // sections) if isinstance(size, int) and size <= sections * MAX_PARTS else None

    @staticmethod
    def _pieces_read(wanted: frozenset[str]) -> int:
        return 1 + max((index for index in range(MAX_PARTS) if str(index) in wanted), default=0)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_rank(context, "..., features")
        shape, axis, sections = tensor.shape, context.axis(self.dim, tensor.rank), self.split_size_or_sections
        param = "split_size_or_sections"
        sizes: Iterable[Size]
        if isinstance(sections, tuple):
            sizes, total = sections, sum(sections)
            if not context.constraints.equal(shape[axis], total):
                wants, hint = f"a size of {total} on axis {axis}", "the sections must add up to the axis; check dim"
                raise context.mismatch("input", wants, expected=total, actual=shape[axis], hint=hint, param=param)
        else:
            count = self._all_pieces(shape[axis]) or self._pieces_read(context.wanted)
            if self._all_pieces(shape[axis]) is None and not context.wanted:
                message = f"cuts {shape[axis]} into pieces of {sections}, too many or too varied in number to return"
                raise Problem(Code.SHAPE_MISMATCH, message, "read pieces by port, or list their sizes", param)
            hint = "an integer is the size of each piece, not their number"
            checks.long_enough(context, axis, (count - 1) * sections + 1, param=param, hint=hint)
            last = context.constraints.minimum(shape[axis] - (count - 1) * sections, sections)
            sizes = [sections] * (count - 1) + [last]
        return {str(n): tensor.with_shape((*shape[:axis], size, *shape[axis + 1 :])) for n, size in enumerate(sizes)}

    def call(self, call: Call) -> Expr:
        sections = self.split_size_or_sections
        pieces = _method(call, "split", sections if isinstance(sections, int) else list(sections), dim=self.dim)
        if self._all_pieces(call.types["input"].shape[self.dim]):
            return pieces
        return code.expr("pieces[:count]", pieces=pieces, count=self._pieces_read(call.wanted))

    def layout(self, outputs: Iterable[str]) -> Layout:
        return tuple(outputs)
