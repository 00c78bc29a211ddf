"""The code that casts a module to a model's dtype, sparing the tensors that have dtypes of their own."""

from collections.abc import Sequence

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType

_CAST = code.helper(
    "_cast",
    '''
    def _cast(module: nn.Module, dtype: torch.dtype, keep: list[str]) -> nn.Module:
        """`module.to(dtype)`, except for the parameters and buffers named in `keep`."""

        def tensors() -> dict[str, torch.Tensor]:
            parameters = module.named_parameters(remove_duplicate=False)
            return dict([*parameters, *module.named_buffers(remove_duplicate=False)])

        before = tensors()
        kept = {name: before[name].data for name in keep}
        # `to` leaves alone what is in the dtype already, so ties and other references to these survive.
        for name, data in kept.items():
            before[name].data = data.new_empty(0, dtype=dtype)
        nn.Module.to(module, dtype)
        after = tensors()
        for name, data in kept.items():
            after[name].data = data
        return module
    ''',
)


def cast(module: Expr, dtype: DType, keep: Sequence[str]) -> Expr:
    if keep:
        return code.call(_CAST, [module, dtype], {"keep": list(keep)})
    if dtype is DType.FLOAT32:
        return code.expr("module.float()", module=module)
    return code.expr("module.to(dtype)", module=module, dtype=dtype)
