"""What `torch.finfo` says of a dtype. For `model_dtype` it is read as the model runs, so it follows a cast."""

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Dtype
from modelkiln_service.formulas.terms import Number, Term
from modelkiln_service.shapes import DType, TensorType

FAMILY = Family("Limits of a dtype")

_FORMATS = {DType.FLOAT16: (10, 15), DType.BFLOAT16: (7, 127), DType.FLOAT64: (52, 1023), DType.FLOAT32: (23, 127)}
"""The bits of the fraction, and the largest exponent."""
_LARGEST = {dtype: (2 - 2.0**-bits) * 2.0**exponent for dtype, (bits, exponent) in _FORMATS.items()}
_LIMITS = {
    "finfo_min": {dtype: -largest for dtype, largest in _LARGEST.items()},
    "finfo_max": _LARGEST,
    "finfo_eps": {dtype: 2.0**-bits for dtype, (bits, _) in _FORMATS.items()},
    "finfo_tiny": {dtype: 2.0 ** (1 - exponent) for dtype, (_, exponent) in _FORMATS.items()},
}
_HELPER = '''
    def _{name}(dtype: torch.dtype) -> float:
        """TorchScript has no torch.finfo."""
        if dtype == torch.float16:
            return {float16!r}
        if dtype == torch.bfloat16:
            return {bfloat16!r}
        return {float64!r} if dtype == torch.float64 else {float32!r}
    '''


@FAMILY.declare(Api.CUSTOM, *_LIMITS)
def limit(call: CallSite, dtype: Dtype) -> float | Term:
    checks.floating(TensorType((), dtype))
    values, given = _LIMITS[call.name], call.values["dtype"]
    if not isinstance(given, Term):
        return values[dtype]
    helper = code.helper(f"_{call.name}", _HELPER.format(name=call.name, **{str(k): v for k, v in values.items()}))
    return Term(Number.FLOAT, code.call(helper, [given.code]), code.call(code.name(call.name), [given.source]))
