"""Optimisation passes over a translated graph, limited to those that keep its results.

onnxscript's own optimiser also applies rewrite rules that match constants within a tolerance, and so take `x + 1e-8`
and `x * 0.999995` for `x`. Runtimes make the other simplifications themselves when they load a file.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

_RANDOM_OPERATIONS = ("Random", "Dropout", "Bernoulli", "Multinomial")
_FOLD_BATCH_NORM = (
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
)


def is_random(node: ir.Node) -> bool:
    return node.op_type.startswith(_RANDOM_OPERATIONS)


def optimise(model: ir.Model) -> None:
    common.InlinePass()(model)
    _decompose_sigmoids(model.graph)
    for _ in range(2):  # The second round folds what the shapes found in the first allow.
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
        rewriter.rewrite(model, _FOLD_BATCH_NORM)
    ir.passes.Sequential(
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _decompose_sigmoids(graph: ir.Graph) -> None:
    """ONNX Runtime's Sigmoid is only within 1e-7, and so is 0 below -17. That does for a gate, and for nothing else."""
    for node in [node for node in graph if node.op_type == "Sigmoid"]:
        (logit,), (result,) = node.inputs, node.outputs
        if result.is_graph_output() or any(user.op_type != "Mul" for user in result.consumers()):
            tape = ir.tape.Tape()
            one = tape.op("CastLike", [tape.op("Constant", [], {"value_float": 1.0}), logit])
            exact = tape.op("Reciprocal", [tape.op("Add", [tape.op("Exp", [tape.op("Neg", [logit])]), one])])
            ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [exact])


def _may_fold(node: ir.Node) -> bool | None:
    """None leaves it to onnxscript, which would fold a dropout of weights into one draw."""
    return False if is_random(node) else None
