"""A module that is cast or moved computes what one compiled in that dtype does, eager and scripted."""

import pytest
import torch

from modelkiln.torch_compat import script
from tests.support import built, module_of, planned

FLOATS, TOKENS = {"shape": ["B", 4]}, {"shape": ["B", 4], "dtype": "int64"}
FC = {"id": "fc", "type": "Linear", "params": {"out_features": 4}}
STEPS = {"inputs": {"t": {}}, "nodes": [{"expr": "to(sin(t / 3), model_dtype) + ones([4])"}]}


def model(*nodes, x=FLOATS, **more):
    nodes = [{"expr": node} if isinstance(node, str) else node for node in nodes]
    return {"modelkiln": 1, "inputs": {"x": x}, "nodes": nodes, **more}


def layer(kind, **params):
    return {"id": "layer", "type": kind, "params": params}


MODELS = {
    "a cast back": model("to(softmax(float(x), -1), model_dtype)", FC),
    "no weights": model("to(softmax(float(x), -1), model_dtype)"),
    "dtype arguments": model("softmax(float(x), -1, model_dtype) + sum(x > 0, dtype=model_dtype)", FC),
    "beside integers": model("ones([B, 4]) + arange(4, dtype=model_dtype) * x", FC, x=TOKENS),
    "beside float32": model({"id": "wide", "expr": "float(x)"}, "ones(size(wide)) * (wide > 0)", FC),
    "beside a quotient": model({"id": "third", "expr": "x / 3"}, "full(size(third), 0.1)", FC, x=TOKENS),
    "beside a float32 input": model("ones(size(x)) * (x > 0)", FC, x=FLOATS | {"dtype": "float32"}),
    "a number on the left": model("0.7 % sum(abs(x))"),
    "a number or a tensor": model({"id": "wide", "expr": "float(x)"}, "0.1 if B > 9 else sum(wide)"),
    "a block without weights": model({"type": "Steps"}, FC, x=TOKENS, blocks={"Steps": STEPS}),
    "blocks in blocks": model(
        {"id": "outer", "type": "Outer", "repeat": 2, "chain": False},
        "sum(outer[:])",
        FC | {"repeat": 2},
        x=TOKENS,
        blocks={"Steps": STEPS, "Outer": {"inputs": {"dtype": {}}, "nodes": [{"type": "Steps", "inputs": "dtype"}]}},
    ),
    "only an optional input": model(
        "ones([2, 4]) if x is None else ones([2, 4]) * 2", FC, x=TOKENS | {"optional": True}
    ),
    "AvgPool3d": model("reshape(x, [B, 1, 1, 2, 2]) / 3", layer("AvgPool3d", kernel_size=[1, 2, 2])),
    "LocalResponseNorm": model("reshape(x, [B, 2, 1, 2]) / 3", layer("LocalResponseNorm", size=2)),
    "RReLU": model(layer("RReLU")),
    "MultiMarginLoss": model(
        {"id": "label", "expr": "argmax(x, 1)"}, layer("MultiMarginLoss") | {"inputs": ["x", "label"]}
    ),
}


def argument(plan, device="cpu"):
    return (torch.arange(8, device=device).view(2, 4) - 2).to(getattr(torch, plan.inputs["x"].dtype))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("compiled_in", "cast_to"), [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float64")]
)
def test_a_cast_module_is_the_module_compiled_in_that_dtype(name, compiled_in, cast_to):
    plan, module = planned(MODELS[name], dtype=cast_to), built(MODELS[name], dtype=compiled_in).eval()
    expected, dtype = module_of(plan).eval(), getattr(torch, cast_to)
    expected.load_state_dict(module.state_dict())
    for each in [script(module), module] if cast_to == "bfloat16" else [module]:
        assert list(each.state_dict()) == [tensor.name for tensor in plan.tensors]
        torch.testing.assert_close(each.to(dtype)(argument(plan)), expected(argument(plan)), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_moved_module_makes_its_tensors_where_it_is(name):
    plan = planned(MODELS[name])
    assert module_of(plan).eval().to("meta")(argument(plan, "meta")).is_meta


def test_a_cast_to_the_model_dtype_takes_any_floating_input():
    module = built(model("to(x, model_dtype)", FC), dtype="bfloat16")
    assert module(torch.ones(1, 4, dtype=torch.float64)).dtype is torch.bfloat16


def test_a_block_without_weights_can_still_be_called_alone():
    module = built(model({"id": "steps", "type": "Steps"}, FC, x=TOKENS, blocks={"Steps": STEPS}), dtype="float16")
    assert module.steps(torch.ones(1, 4, dtype=torch.int64)).dtype is torch.float16
