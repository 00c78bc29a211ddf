"""The rules of a model of weights only: nothing in it may describe a forward, and its layers' sizes are given."""

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.spec.model import Block

_INFERRED_SIZES = frozenset(
    """
    in_features in1_features in2_features in_channels num_features num_channels normalized_shape input_size embed_dim
    d_model num_parameters
    """.split()  # noqa: SIM905
)
"""The catalog's params that otherwise follow from a layer's input."""


def check_no_forward(context: AnalysisContext, block: Block, path: str) -> None:
    found = [(block.origin, key) for key in ("inputs", "outputs", "role", "require") if getattr(block, key)]
    for node in block.nodes:
        found += [(node.origin, key) for key in ("expr", "inputs", "outputs", "expect") if getattr(node, key)]
    for origin, key in found:
        message = f"{f'the block {block.name}' if path else 'the model'} has `{key}`, and nothing runs in a model of"
        hint = "remove it, or remove weights_only"
        context.report(origin.at(key), Code.INVALID_VALUE, f"{message} weights only", node=path, hint=hint)


def check_sizes_given(component: Component) -> None:
    if not isinstance(component, Builtin):
        message = "is a plugin, whose weights are found by running it, and nothing runs in a model of weights only"
        raise Problem(Code.INVALID_VALUE, message, "write its tensors as Parameter and Buffer nodes")
    missing = [name for name, value in component if value is None and name in _INFERRED_SIZES]
    if missing and component.input_ports:
        reason = "a model of weights only has no input to take it from"
        raise Problems([Problem(Code.MISSING_PARAM, f"needs {name}: {reason}", f"set {name}") for name in missing])
