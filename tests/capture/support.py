"""A module's way to YAML and back in one process, and the comparison of the two on inputs that a test chooses."""

import copy
from typing import NamedTuple

import torch
from torch import nn

import modelkiln
from modelkiln_service.spec.model import ModelSpec
from modelkiln_service.spec.writing import write_spec
from tests.support import REGISTRY, module_of, planned, read


class Captured(NamedTuple):
    spec: ModelSpec
    text: str

    @property
    def types(self):
        """Of all its nodes but formulas."""
        return [node.type for block in (*self.spec.blocks, self.spec) for node in block.nodes if node.type]


class Net(nn.Module):
    """A module whose forward is `run(self, ...)`, and whose attributes are `parts`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None, z=None):
        return self.run(self, *(each for each in (x, y, z) if each is not None))


def round_trip(model, *shapes, sizes=({"B": 1, "T": 5}, {"B": 3, "T": 2}), **options):
    """Captures a module of float inputs with these shapes, and compares it at other sizes."""
    named = dict(zip("xyz", shapes or [["B", "T", 4]], strict=False))
    result = captured(model, {name: {"shape": shape} for name, shape in named.items()}, **options)
    generator = torch.Generator().manual_seed(0)
    calls = (
        {name: torch.randn([each.get(n, n) for n in shape], generator=generator) for name, shape in named.items()}
        for each in sizes
    )
    assert_same(model, result.text, *calls, registry=options.get("registry", REGISTRY))
    return result


def captured(model, inputs, registry=REGISTRY, **options):
    spec, _ = read(modelkiln.capture(model, inputs, **options).content, registry=registry)
    return Captured(spec, write_spec(spec, "yaml").content.decode())


def assert_same(model, text, *calls, dtype="float32", tolerance=1e-4, registry=REGISTRY):
    """Keys and ties; then, for each dict of inputs, results, gradients and buffers in both modes."""
    print(text)
    plan = planned(text, dtype=dtype, registry=registry)
    compiled, original = module_of(plan), copy.deepcopy(model)
    assert _described(compiled) == _described(original)
    compiled.load_state_dict(original.state_dict())
    for inputs in calls:
        given = {name: inputs[name] for name in plan.inputs if name in inputs}
        for training in (True, False):
            torch.testing.assert_close(
                _run(compiled.train(training), given, by_name=False),
                _run(original.train(training), inputs, by_name=len(inputs) > 1),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
            )
    return plan


def _described(module):
    state = module.state_dict(keep_vars=True)
    first = {id(state[key]): key for key in sorted(state, reverse=True)}
    return {key: (type(t), t.shape, t.dtype, t.requires_grad, first[id(t)]) for key, t in state.items()}


def _run(module, inputs, by_name):
    leaves = {name: each.clone().requires_grad_(each.is_floating_point()) for name, each in inputs.items()}
    given = {name: each.clone() for name, each in leaves.items()}
    torch.default_generator.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        outputs = _tensors(module(**given) if by_name else module(*given.values()))
    sources = leaves | dict(module.state_dict(keep_vars=True))
    sources = {name: each for name, each in sources.items() if each.requires_grad}
    terms = [(each * torch.arange(each.numel()).cos().view(each.shape)).sum() for each in outputs if each.requires_grad]
    found = torch.autograd.grad(sum(terms), list(sources.values()), materialize_grads=True) if terms else ()
    gradients = {name: each.to_dense() for name, each in zip(sources, found, strict=False)}
    return {"outputs": outputs, "gradients": gradients, "state": dict(module.state_dict())}


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result]
    parts = result if isinstance(result, tuple | list) else getattr(result, "__dict__", result or {}).values()
    return [tensor for part in parts for tensor in _tensors(part)]
