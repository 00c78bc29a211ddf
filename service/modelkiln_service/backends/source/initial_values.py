"""The generated code that gives tensors the initial values that the spec chose, and keeps those that no file stores."""

import ast
from collections.abc import Iterator

from modelkiln.weights.unstored import KEPT_ATTRIBUTE
from modelkiln_service import code
from modelkiln_service.catalog.initialisers import Computed, Eye, Values, Weight
from modelkiln_service.catalog.schemes import Scheme
from modelkiln_service.code import Expr
from modelkiln_service.plan.model import Plan

_INITIALISE = code.helper(
    "_initialise",
    '''
    def _initialise(tensor: Tensor, compute) -> None:
        """Copies what `compute()` gives into a tensor. Neither autocast nor the default dtype may round it first."""
        if tensor.is_meta:
            return
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                tensor.copy_(compute())
        finally:
            if default is not torch.float32:
                torch.set_default_dtype(default)
    ''',
)
_KEEP_UNSTORED = code.helper(
    "_keep_unstored",
    '''
    def _keep_unstored(model: nn.Module, attribute: str) -> None:
        """Lets modelkiln's `fill` restore the buffers that are in no state dict, after `to_empty` has wiped them."""
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        for module in model.modules():
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            if kept := {name: each for name, each in buffers if id(each) not in stored and not each.is_meta}:
                setattr(module, attribute, kept)
    ''',
)


def initialise(tensor: Expr, weight: Weight, scheme: Scheme) -> Iterator[ast.stmt]:
    if scheme.torch_name:
        yield ast.Expr(code.call(code.attribute(code.expr("nn.init"), scheme.torch_name), [tensor], scheme.arguments))
    elif isinstance(computed := weight.initialiser, Computed) and computed.steps:
        (function,) = code.statements("def _values() -> Tensor: return result", result=computed.code)
        assert isinstance(function, ast.FunctionDef)
        function.body[:0] = [ast.Assign([code.name(name)], value, lineno=0) for name, value in computed.steps]
        yield function
        yield from code.statements("copy(tensor, _values)", copy=_INITIALISE, tensor=tensor)
    else:
        yield from code.statements(
            "copy(tensor, lambda: values)", copy=_INITIALISE, tensor=tensor, values=_values(weight)
        )
    if weight.zero_row is not None:
        yield from code.statements("nn.init.zeros_(tensor[row])", tensor=tensor, row=weight.zero_row)


def keep_unstored(plan: Plan) -> list[ast.stmt]:
    """For the end of `Model.__init__`."""
    return code.statements("keep(self, name)", keep=_KEEP_UNSTORED, name=KEPT_ATTRIBUTE) if plan.unstored else []


def _values(weight: Weight) -> Expr:
    """For the initialisers that torch.nn.init lacks, or does not have for every dtype and device."""
    initialiser, shape = weight.initialiser, weight.shape
    if isinstance(initialiser, Eye):
        return code.expr("torch.eye(rows, columns, device='cpu')", rows=shape[0], columns=shape[1])
    if isinstance(initialiser, Values):
        template = "torch.tensor(numbers, dtype=torch.float64, device='cpu').view(shape)"
        return code.expr(template, numbers=list(initialiser.values), shape=shape)
    assert isinstance(initialiser, Computed)
    return initialiser.code
