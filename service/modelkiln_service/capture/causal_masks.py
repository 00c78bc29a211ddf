"""Turns a mask that is only causal into `is_causal`, which torch's fused attention kernels need.

Libraries write the mask out whenever they are traced.
"""

from __future__ import annotations

import ast

from modelkiln_service.capture.program import Call, Operand, Operation, Tensor, names_in

_ATTENTION = "scaled_dot_product_attention"
_MASK_POSITION = 3


def use_causal_flags(root: Call) -> None:
    for operation in (item for call in root.calls() for item in call.items if isinstance(item, Operation)):
        match operation.expr:
            case ast.Call(
                ast.Name(name) as function, [ast.Name(query), ast.Name(key), _, ast.Name(mask)] as args, keywords
            ):
                is_plain = name == _ATTENTION and all(each.arg != "is_causal" for each in keywords)
                length = is_plain and _causal_length(operation.operands.get(mask))
                tensors = [operation.operands.get(each) for each in (query, key)]
                if length and all(isinstance(each, Tensor) and each.type.shape[-2] == length for each in tensors):
                    flag = ast.keyword("is_causal", ast.Constant(True))
                    operation.expr = ast.Call(function, args[:_MASK_POSITION], [flag, *keywords])
                    read = set(names_in(operation.expr))
                    operation.operands = {name: each for name, each in operation.operands.items() if name in read}


def _causal_length(mask: Operand | None) -> object:
    """The side of a mask that is true where the key's position is at most the query's. None for any other."""
    while isinstance(mask, Tensor) and mask.maker:
        operands = mask.maker.operands
        match mask.maker.expr:
            case ast.Call(ast.Name("expand"), [ast.Name(name), *_]):
                mask = operands.get(name)
            case ast.Compare(ast.Name(keys), [ast.LtE()], [ast.Name(queries)]) | ast.Compare(
                ast.Name(queries), [ast.GtE()], [ast.Name(keys)]
            ):
                length = _positions(operands.get(keys), -1)
                return length if length == _positions(operands.get(queries), -2) else None
            case _:
                break
    return None


def _positions(tensor: Operand | None, axis: int) -> object:
    """The `n` of an `arange(n)` that lies along this axis, with no other of any length."""
    if (
        not isinstance(tensor, Tensor)
        or tensor.type.rank < -axis
        or tensor.type.numel != (length := tensor.type.shape[axis])
    ):
        return None
    while isinstance(tensor, Tensor) and tensor.maker and tensor.type.numel == length:
        operands = tensor.maker.operands
        match tensor.maker.expr:
            case ast.Call(ast.Name("arange"), [_], []):
                return length if tensor.type.dtype.is_integer else None
            case ast.Call(ast.Name("unsqueeze" | "view" | "reshape"), [ast.Name(name), *_]):
                tensor = operands.get(name)
            case ast.Subscript(ast.Name(name), ast.Tuple(indices)) if all(map(_keeps_order, indices)):
                tensor = operands.get(name)
            case _:
                break
    return None


def _keeps_order(index: ast.expr) -> bool:
    return isinstance(index, ast.Slice) or (isinstance(index, ast.Constant) and index.value in (None, Ellipsis))
