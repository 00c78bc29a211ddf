"""The generated code that tags each numbered layer with its state-dict key, for `Client.fill`."""

from __future__ import annotations

import ast

from modelkiln.module_keys import KEY_ATTRIBUTE, keys_digest
from modelkiln_service import code
from modelkiln_service.plan.model import Layer, Plan, Repeat, Step

_MARK_LAYERS = code.helper(
    "_mark_layers",
    '''
    def _mark_layers(model: nn.Module, attribute: str, layout: str) -> None:
        """Lets modelkiln's `fill` know each layer of a list, even after the list has been cut or reordered."""
        for key, module in model.named_modules():
            if key.rpartition(".")[2].isdecimal():
                setattr(module, attribute, f"{layout}:{key}")
    ''',
)


def mark_layers(plan: Plan) -> list[ast.stmt]:
    """For the end of `Model.__init__`."""
    keys = [key for tensor in plan.tensors for key in (tensor.name, *tensor.aliases)]
    if not (keys and any(map(_holds_a_list, plan.root.steps))):
        return []
    return code.statements(
        "mark(self, attribute, layout)", mark=_MARK_LAYERS, attribute=KEY_ATTRIBUTE, layout=keys_digest(keys)
    )


def _holds_a_list(step: Step) -> bool:
    if isinstance(step.operation, Layer):
        return any(part.isdecimal() for weight in step.operation.weights for part in weight.name.split("."))
    return isinstance(step.operation, Repeat) or any(map(_holds_a_list, step.contents))
