"""Side effects of nodes: random draws and updated weights, which make their number and order matter."""

import ast

from modelkiln_service.plan.model import Expression, Layer

# Functions that draw random numbers: always, or unless the argument with this position, name and default is 0.
_RANDOM_FUNCTIONS: dict[str, tuple[int, str, float] | None] = {
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like", "bernoulli", "gumbel_softmax")),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), (1, "p", 0.5)),
    "drop_path": (1, "drop_prob", 0.0),
    **dict.fromkeys(("attention", "scaled_dot_product_attention"), (4, "dropout_p", 0.0)),
}


def may_draw(operation: Layer | Expression) -> bool:
    """Whether it may use torch's generator. Nothing is known of a plugin, so it may."""
    if isinstance(operation, Expression):
        text = operation.formula.text
        return any(name in text for name in _RANDOM_FUNCTIONS) and has_draw(ast.parse(text))
    layer = operation.component
    if layer.is_random and getattr(layer, "p", None) != 0:
        return True
    return layer.plugin() is not None or bool(getattr(layer, "dropout", 0))


def has_draw(formula: ast.AST) -> bool:
    return any(map(_is_draw, ast.walk(formula)))


def updated_weights(layer: Layer) -> list[str]:
    """Those that a call changes: running statistics, and a table that is renormalised."""
    renormalises = getattr(layer.component, "max_norm", None) is not None
    return [weight.name for weight in layer.weights if layer.inputs and (renormalises or not weight.trainable)]


def updates_operands(expression: Expression) -> bool:
    """Whether it may change a tensor that it is given: the running statistics of a `batch_norm` that may train."""
    text = expression.formula.text
    return "batch_norm" in text and any(map(_is_update, ast.walk(ast.parse(text))))


def _is_update(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("batch_norm"), [_, running_mean, _], keywords):
            training = [ast.unparse(each.value) for each in keywords if each.arg == "training"]
            return ast.unparse(running_mean) != "None" and training != ["False"]
    return False


def _is_draw(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name), arguments, keywords) if name in _RANDOM_FUNCTIONS:
            if (switch := _RANDOM_FUNCTIONS[name]) is None:
                return True
            position, keyword, default = switch
            named = [each.value for each in keywords if each.arg == keyword]
            probability = [*arguments[position:], *named, ast.Constant(default)][0]
            return not (isinstance(probability, ast.Constant) and probability.value == 0)
    return False
