"""From a recorded call of torch to the formulas that mean the same, in values and in gradients.

A call is `torch.NAME(...)`, `F.NAME(...)` or `Tensor.NAME(self, ...)`. Its rewrites come first, and then the formula
function of that name. A rewrite that names its namespace, as in `Tensor.where`, marks a name that means something else
there, so only such rewrites apply. A function that draws random numbers keeps its distribution.
"""

import ast
from collections.abc import Iterator

from modelkiln_service import code
from modelkiln_service.capture.rewrites import creation, layers, layout, maths
from modelkiln_service.capture.rewrites.matching import Rewrite, TypeOf, value_of
from modelkiln_service.capture.rewrites.tidying import tidied, without_inert_keywords
from modelkiln_service.formulas.functions import ALIASES, FUNCTIONS
from modelkiln_service.formulas.functions.declaration import Api
from modelkiln_service.shapes import TensorType

__all__ = ["assumptions", "spellings"]

REWRITES: dict[str, list[Rewrite]] = {}
for _rewrite in (*maths.REWRITES, *layout.REWRITES, *creation.REWRITES, *layers.REWRITES):
    for _name in _rewrite.names.split():
        REWRITES.setdefault(_name, []).append(_rewrite)

SAME_NAMES = frozenset(name for name, (first, *_) in FUNCTIONS.items() if first.api is not Api.CUSTOM)
"""The formula functions that are torch's."""

_OTHER_NAMES = {
    **ALIASES,
    **{f"special_{name}": name for name in ("erf", "erfc", "erfinv", "exp2", "expm1", "log1p", "logit", "sinc")},
    **{f"special_{name}": name for name in ("softmax", "log_softmax", "logsumexp", "digamma", "xlogy")},
    **{f"linalg_{name}": name for name in ("matmul", "solve_triangular")},
    "special_expit": "sigmoid",
    "special_gammaln": "lgamma",
    "log_sigmoid": "logsigmoid",
    "_threshold": "threshold",
    "concat": "cat",
    "fix": "trunc",
    "ger": "outer",
    "split_with_sizes": "split",
    # Any value will do for memory that was never written.
    "empty": "zeros",
    "empty_like": "zeros_like",
    "new_empty": "new_zeros",
}


def spellings(call: ast.Call, type_of: TypeOf) -> Iterator[ast.expr]:
    """The formulas that mean exactly this call, best first. Some may not bind, or may have another type."""
    match call.func:
        case ast.Attribute(ast.Name("torch" | "F" | "Tensor" as namespace), written):
            name = _OTHER_NAMES.get(written, written)
        case _:
            return
    if any(isinstance(each, ast.Starred) for each in call.args) or not all(each.arg for each in call.keywords):
        return
    keywords = without_inert_keywords(call.keywords)
    special = REWRITES.get(f"{namespace}.{name}", [])
    for rewrite in special or REWRITES.get(name, []):
        if formula := rewrite.apply(name, call.args, keywords, type_of):
            yield formula
    if name in SAME_NAMES and not special:
        yield tidied(ast.Call(code.name(name), list(call.args), keywords))


def assumptions(call: ast.Call, type_of: TypeOf) -> Iterator[ast.expr]:
    """The conditions on sizes under which the spellings hold, beyond those that binding them finds.

    torch's `squeeze` drops any axis that happens to be 1, and a formula's drops only one that is fixed at 1.
    """
    match call:
        case ast.Call(ast.Attribute(attr="squeeze"), [tensor, *rest]) if isinstance(
            seen := type_of(tensor), TensorType
        ):
            given = [value_of(each, type_of) for each in (*rest, *(keyword.value for keyword in call.keywords))]
            dims = [dim for each in given for dim in (each if isinstance(each, list) else [each])]
            for axis, size in enumerate(seen.shape):
                if not isinstance(size, int) and (not dims or axis in dims or axis - seen.rank in dims):
                    yield code.expr("size(tensor, axis) != 1", tensor=tensor, axis=axis)
