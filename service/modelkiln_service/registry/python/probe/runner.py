"""Construction, tracing and running of one plugin module, from the same generated code that `model.py` will hold.

A module is made on the meta device and run on fake tensors, so its size costs nothing. Only a small one is also made
and run for real.
"""

from __future__ import annotations

import ast
import logging
import math
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from modelkiln import torch_compat
from modelkiln_service import code
from modelkiln_service.catalog.casting import cast
from modelkiln_service.catalog.component import Layout
from modelkiln_service.catalog.initialisers import Constructed, Weight
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.example_inputs import Recipe, example_inputs
from modelkiln_service.registry.python.probe.macs import MacCounter
from modelkiln_service.registry.python.probe.meta_device import construction_device
from modelkiln_service.registry.python.probe.outputs import OutputInfo, describe, dtype_of, plain_size, unpack
from modelkiln_service.registry.python.probe.precision import CastExceptions, find_cast_exceptions, named_tensors
from modelkiln_service.registry.python.probe.strict_fake_tensors import StrictChecks
from modelkiln_service.registry.python.probe.sympy_sizes import Symbols
from modelkiln_service.registry.python.probe_result import Types, with_sizes
from modelkiln_service.registry.tensor_caches import clear_tensor_caches, is_valueless
from modelkiln_service.shapes import DType, evaluate, symbol

Values = Mapping[str, int]
"""A concrete size for each symbol."""

_REAL_INPUT_ELEMENTS = 1 << 22


class Sample(NamedTuple):
    values: Values
    result: OutputInfo


class FakeTrace(NamedTuple):
    result: OutputInfo
    """Its sizes are integers or sympy expressions."""
    symbols: Symbols
    values: Values
    """The sizes that it was traced at."""
    guards: list[Any]
    """The conditions that torch assumed of the symbols while tracing."""


@dataclass
class ProbedModule:
    constructor: Expr
    call: Expr
    """A call of `module` on `input_0`, `input_1`, ..."""
    inputs: Types
    dtype: DType
    output_names: tuple[str, ...]
    """Names for the outputs, in order, if the module does not name them."""
    packages: tuple[str, ...]
    """The plugin's packages. An error message cites the last line of its traceback that is within them."""
    kept: Sequence[str] = ()
    """The parameters and buffers that are not cast to `dtype`."""
    real_weight_bytes: int = 64 << 20
    """A module with more is run only on fake tensors."""

    def describe_inputs(self, values: Values) -> str:
        return " and ".join(map(str, with_sizes(self.inputs, values).values())) or "no input"

    def cast_exceptions(self) -> CastExceptions:
        with torch.device(self._device):
            return find_cast_exceptions(self._construct, self.dtype)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        owners: dict[int, tuple[Any, list[str]]] = {}
        for name, tensor in self._skeleton.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                raise Problem(Code.PLUGIN_FAILED, f"has {name} in its state dict, which is not a plain tensor")
            if nn.parameter.is_lazy(tensor):
                hint = "give the module its sizes when it is made"
                raise Problem(Code.PLUGIN_FAILED, f"has the lazy parameter {name}, whose shape is unknown", hint)
            owners.setdefault(id(tensor), (tensor, []))[1].append(name)
        return tuple(
            Weight(
                name,
                tuple(tensor.shape),
                Constructed(),
                isinstance(tensor, nn.Parameter),
                None if tensor.dtype is getattr(torch, self.dtype) else dtype_of(tensor, name),
                aliases=tuple(aliases),
                frozen=isinstance(tensor, nn.Parameter) and not tensor.requires_grad,
            )
            for tensor, (name, *aliases) in owners.values()
        )

    def attends(self) -> bool:
        kinds = nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder
        return any(isinstance(module, kinds) for module in self._skeleton.modules())

    def can_run_for_real(self, values: Values) -> bool:
        weight_count = sum(math.prod(weight.shape) for weight in self.weights)
        elements = sum(evaluate(tensor.numel, values) for tensor in self.inputs.values())
        return weight_count * self.dtype.size_bytes <= self.real_weight_bytes and elements <= _REAL_INPUT_ELEMENTS

    def run_for_real(self, values: Values, recipe: Recipe) -> OutputInfo:
        """If the module has optional inputs, it must also run without them."""
        if any(tensor.optional for tensor in self.inputs.values()):
            pairs = zip(self.inputs.values(), example_inputs(self.inputs, values, recipe), strict=True)
            self._run(self._real, [None if tensor.optional else example for tensor, example in pairs])
        return describe(self._run(self._real, example_inputs(self.inputs, values, recipe)), self.output_names)

    def run_in_training(
        self, values: Values, recipe: Recipe, *, gradients: bool = False
    ) -> tuple[Layout, list[torch.Tensor]]:
        returned = self._run(self._make().train(), example_inputs(self.inputs, values, recipe), gradients=gradients)
        layout, _, tensors = unpack(returned, self.output_names)
        return layout, list(tensors.values())

    def is_restored_by_state_dict(self, values: Values, recipe: Recipe) -> bool:
        """Whether a module that is made under another seed, and given this one's state, then computes the same."""
        tensors = example_inputs(self.inputs, values, recipe)

        def results(seed: int, state: Mapping[str, Any]) -> list[torch.Tensor]:
            with seeded(seed):
                module = self._make().eval()
            # As builds and clients give a module its weights: in new memory, and bypassing any hook of load_state_dict.
            for name, tensor in module.state_dict(keep_vars=True).items():
                tensor.data = state[name].clone()
            with seeded(0):
                return list(unpack(self._run(module, [t.clone() for t in tensors]), self.output_names)[2].values())

        state = self._real.state_dict()
        first = results(1, state)
        # One that does not even agree with itself has a generator of its own, and is meant to be random.
        return _all_close(first, results(2, state)) or not _all_close(first, results(1, state))

    def trace(self, values: Values, *, symbolic: bool) -> FakeTrace:
        # A new module each time, since one that keeps a cache would keep fake tensors in it.
        module, device = self._without_weights(), torch.device(self._device)
        environment = ShapeEnv(duck_shape=False)
        sizes: dict[str, Any] = dict(values)
        symbols = {}
        for name, value in values.items() if symbolic else ():
            variable = environment.create_symbol(value, torch_compat.ConstantSource(name), DimDynamic.DYNAMIC)
            sizes[name], symbols[variable] = environment.create_symintnode(variable, hint=value), symbol(name)
        fake_mode = torch_compat.FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
        with fake_mode, torch_compat.enable_python_dispatcher(), device:
            tensors = [
                torch.empty([sizes.get(str(size), size) for size in tensor.shape], dtype=getattr(torch, tensor.dtype))
                for tensor in self.inputs.values()
            ]
            with MacCounter() as counter, StrictChecks():
                result = describe(self._run(module, tensors), self.output_names)
        result = result._replace(macs=plain_size(counter.macs))
        return FakeTrace(result, symbols, values, list(dict.fromkeys(guard.expr for guard in environment.guards)))

    @cached_property
    def _skeleton(self) -> nn.Module:
        return self._without_weights()

    @cached_property
    def _real(self) -> nn.Module:
        module = self._make().eval()
        if name := next((name for name, tensor in named_tensors(module).items() if is_valueless(tensor)), ""):
            hint = "if it comes from a cache, use functools.cache, or put torch.get_default_device() in the key"
            raise Problem(Code.PLUGIN_FAILED, f"has {name} on the meta device when it is made on the CPU", hint)
        return module

    @cached_property
    def _device(self) -> str:
        return construction_device(self._construct)

    def _without_weights(self) -> nn.Module:
        with torch.device(self._device):
            return self._make().eval()

    def _construct(self) -> nn.Module:
        clear_tensor_caches(self.packages)
        return construct(self.constructor)

    def _make(self) -> nn.Module:
        return cast_module(self._construct(), self.dtype, self.kept)

    def _run(self, module: nn.Module, tensors: list[Any], *, gradients: bool = False) -> object:
        clear_tensor_caches(self.packages)
        with torch.set_grad_enabled(gradients):
            return evaluated(self.call, module=module, **{f"input_{i}": each for i, each in enumerate(tensors)})


def evaluated(expression: Expr, **variables: object) -> Any:
    """Evaluates a generated expression. `code` ensures that a request contributed only literals to it."""
    namespace = {"torch": torch, "nn": nn, **variables}
    for definition in code.definitions(expression):
        with torch_compat.jit_script_exported():
            exec(definition.source, namespace)
    return eval(ast.unparse(expression), namespace)


def construct(constructor: Expr) -> nn.Module:
    module = evaluated(constructor)
    if not isinstance(module, nn.Module):
        raise Problem(Code.PLUGIN_FAILED, f"made a {type(module).__name__}, where an nn.Module is needed")
    return module


def cast_module(module: nn.Module, dtype: DType, kept: Sequence[str]) -> nn.Module:
    """Casts it as a model will: through its parent, which bypasses its own `to`."""
    holder = nn.ModuleDict({"held": module})
    evaluated(cast(code.name("holder"), dtype, [f"held.{name}" for name in kept]), holder=holder)
    return holder["held"]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every global generator, since a plugin may use any. They take 32 bits, so the seed is folded."""
    folded = (seed ^ seed >> 32) & 0xFFFFFFFF
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(folded)
            numpy.random.seed(folded)
            torch.manual_seed(folded)
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences logs and warnings: probing provokes errors on purpose, and torch logs each with its traceback."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _all_close(these: list[torch.Tensor], those: list[torch.Tensor]) -> bool:
    return all(
        this.shape == that.shape and torch.allclose(this, that, rtol=1e-3, atol=1e-5, equal_nan=True)
        for this, that in zip(these, those, strict=True)
    )
