"""The whole of model.py: its heading, the imports and helpers that it needs, and its classes."""

from __future__ import annotations

import ast
from functools import lru_cache

from modelkiln_service import code
from modelkiln_service.backends.source.classes import write_classes
from modelkiln_service.backends.source.printing import print_class
from modelkiln_service.plan.model import Plan

_IMPORTS = {"math": "import math", "torch": "import torch", "F": "import torch.nn.functional as F"}

_HEADING = '''"""A PyTorch model, written by modelkiln. `Model()` builds it with weights from torch's own generator.

To give it the weights that were compiled with it, call `safetensors.torch.load_model(model, "model.safetensors")`.
"""'''


@lru_cache(maxsize=2)
def lower(plan: Plan) -> str:
    classes = write_classes(plan)
    needed = list(dict.fromkeys(definition for each in classes for definition in code.definitions(each)))
    helpers = [definition.source for definition in needed if not definition.is_import]
    trees = [*classes, *map(ast.parse, helpers)]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    imports = {definition.source for definition in needed if definition.is_import}
    imports |= {line for name, line in _IMPORTS.items() if name in used}
    heading = "\n".join([_HEADING, "", *sorted(imports), "from torch import Tensor, nn"])
    return "\n\n\n".join([heading, *helpers, *map(print_class, classes)]) + "\n"
