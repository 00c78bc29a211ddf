"""Binds a formula to tensors made up for a test, and runs the code that comes of it."""

import ast
from dataclasses import dataclass, field
from itertools import count

from modelkiln.loading.source import execute_source
from modelkiln_service import code
from modelkiln_service.formulas import UNDEFINED, Variable, bind_formula, parse_formula
from modelkiln_service.formulas.terms import DEVICE, MODEL_DTYPE
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Constraints, DType, Symbolic, TensorType
from modelkiln_service.shapes.checker import Checker

_files = count()


@dataclass
class Block:
    """A scope in which tensor types, sizes and tuples of tensor types are variables, keyed by their names."""

    values: dict = field(default_factory=dict)
    dtype: DType = DType.FLOAT32

    def __post_init__(self):
        self.checker = Checker(constraints=Constraints(), dtype=self.dtype)

    def tensor(self, name, *shape, dtype=DType.FLOAT32, optional=False):
        for size in shape:
            if isinstance(size, str):
                self.values[size] = self.checker.constraints.declare(size)
        sizes = tuple(self.values[size] if isinstance(size, str) else size for size in shape)
        self.values[name] = TensorType(sizes, DType(dtype), optional)
        return self

    def lookup(self, name, port=None):
        name = name if port is None else f"{name}.{port}"
        value = self.values.get(name, UNDEFINED)
        return Variable(name, value) if isinstance(value, tuple | Symbolic) else value

    def copies(self, name, port=None):
        return self.lookup(f"{name}[:]", port) if f"{name}[:]" in self.values else None

    def pieces(self, name):
        return ()

    def siblings(self, name):
        return ""

    def anchor(self):
        tensors = (name for name, value in self.values.items() if isinstance(value, TensorType) and not value.optional)
        return next(map(self.lookup, tensors), None)

    def carrier(self, size):
        tensors = {name: value for name, value in self.values.items() if isinstance(value, TensorType)}
        return next((self.lookup(name) for name, t in tensors.items() if not t.optional and size in t.shape), None)

    def names(self):
        return self.values

    def bind(self, text):
        return bind_formula(parse_formula(text, Limits()), self, self.checker)

    def rebind(self, formula):
        """The formula's own text, bound to nothing but its operands."""
        twin = Block({f"_{position}": self.values[key] for position, key in enumerate(formula.operands)}, self.dtype)
        twin.checker.constraints = self.checker.constraints
        return twin.bind(formula.text)

    def module(self, formula):
        """A module that takes the formula's operands in order."""
        parameters = "".join(f", _{n}: {_annotation(self.values[key])}" for n, key in enumerate(formula.operands))
        written = code.fill(formula.code, {MODEL_DTYPE: code.literal(self.dtype), DEVICE: code.literal(None)})
        helpers = {definition.source for definition in code.definitions(formula.code)}
        source = "\n".join(
            [
                "import math\nimport torch\nimport torch.nn.functional as F",
                *helpers,
                f"class Model(torch.nn.Module):\n    def forward(self{parameters}):",
                f"        return {ast.unparse(written)}\n",
            ]
        )
        return execute_source("formula", f"<formula {next(_files)}>", source.encode()).Model()


def _annotation(value):
    if isinstance(value, TensorType):
        return "torch.Tensor | None" if value.optional else "torch.Tensor"
    return "int" if isinstance(value, Symbolic) else "list[torch.Tensor]"
