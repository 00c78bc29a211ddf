import textwrap

from tests.support import analysed


def one_node(kind, params=None, shape=("B", 4), dtype="float32", **node):
    inputs = {"x": {"shape": list(shape), "dtype": dtype}}
    return {"modelkiln": 1, "inputs": inputs, "nodes": [{"id": "n", "type": kind, "params": params or {}, **node}]}


def direct(factory, *args, shape=("B", 4), dtype="float32", **kwargs):
    return one_node("NnModule", {"factory": factory, "args": list(args), "kwargs": kwargs}, shape, dtype)


def in_slot(role, value, params=None, shape=("B", 4)):
    return one_node("$part", params, shape) | {"params": {"part": {"role": role, "default": value}}}


def error_of(spec, registry, **options):
    """The one error in a spec."""
    (error,) = [each for each in analysed(spec, registry=registry, **options).diagnostics if each.is_error]
    return error


def shapes_of(plan):
    return {name: str(tensor) for name, tensor in plan.outputs.items()}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path.parent


def definition(name, version="1", role=None, factor=1, fields=""):
    """The source of a layer that imports torch only when it is built, which keeps indexing quick."""
    return f"""
from modelkiln.plugins import LayerDefinition, layer

@layer({name!r}, version={version!r}, role={role!r})
class Layer{version}(LayerDefinition):
    {fields}
    def build(self, context):
        from torch import nn
        return nn.PReLU(init={factor})
"""


def dtypes_of(module):
    return {name: tensor.dtype for name, tensor in [*module.named_parameters(), *module.named_buffers()]}
