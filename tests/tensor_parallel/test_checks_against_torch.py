"""A formula or layer that the check accepts gives, on each rank's shards, that rank's shard of the whole result."""

import math
import random
from collections import Counter

import pytest
import torch

from modelkiln_service.analysis.tensor_parallel.gradients import COMPLETE, Backward
from modelkiln_service.analysis.tensor_parallel.layers import FUNCTION_OF
from modelkiln_service.analysis.tensor_parallel.placement import Value
from modelkiln_service.analysis.tensor_parallel.propagation import Propagation
from modelkiln_service.analysis.tensor_parallel.rules import RULES
from modelkiln_service.analysis.tensor_parallel.sites import Findings, Site
from modelkiln_service.formulas.functions import FUNCTIONS
from tests.support import analysed, module_of

DEGREE = 2
RANDOM = {"dropout", "bernoulli", "rand_like", "randn_like"}
# The arguments after the first. `d` and `e` are axes, `n` is a small count, and `y` is another tensor.
ARGUMENTS = {
    "softmax softmin log_softmax cumsum cumprod logcumsumexp unsqueeze squeeze glu argmax argmin any all": "{d}",
    "sum mean prod var std amax amin logsumexp": "{d}, keepdim={flag}",
    "normalize norm diff argsort": "dim={d}",
    "type_as to expand_as matmul mm bmm linear": "{y}",
    "transpose swapaxes movedim flatten": "{d}, {e}",
    "reshape view": "{sizes}",
    "expand broadcast_to": "{expanded}",
    "unflatten": "{d}, {factors}",
    "permute": "{order}",
    "flip": "[{d}]",
    "roll repeat_interleave": "{n}, {d}",
    "select": "{d}, 1",
    "narrow": "{d}, 0, {n}",
    "index_select": "{d}, arange({n})",
    "layer_norm rms_norm": "[{last}]",
    "pad": "[1, 0] * {n}",
    "threshold": "0.1, 2.0",
    "clamp clip clamp_min clamp_max full_like logit": "0.25",
    "new_zeros new_ones": "[{n}]",
    "new_full": "[], 2",
    "lerp": "{y}, 0.3",
    "masked_fill": "{y} > 0.5, 2.0",
}
OTHERS = [
    *("{x} + {y}", "{y} * {x}", "-{x}", "{x} @ {y}", "{y} @ {x}", "({x} > 0.5) * {y}", "where({x} > 0.5, {x}, {y})"),
    *("{x}[{key}]", "{x}[{key}, {key2}]", "{x}[..., {key}]", "{x}[None, {key}, ..., {key2}]", "{x} / size({x}, {d})"),
    *("chunk({x}, {n}, {d})[-1]", "split({x}, {n}, {d})[0]", "unbind({x}, {d})[1]", "topk({x}, 2, {d})[0]"),
    *("sort({x}, {d})[0]", "cummax({x}, {d})[0]", "cummin({x}, {d})[0]", "max({x}, {d})[0]", "min({x}, {y})"),
    *("cat([{x}, {y}], {d})", "concat([{y}, {x}, {x}], {d})", "stack([{x}, {y}], {d})", "sum([{x}, {y}, {x}])"),
    *("linear({y}, {x})", "linear({x}, {y}, {y}[:, 0])", "rms_norm({x}, [{last}], mean({y}, 0))", "sum({x})"),
    *("einsum('...ij,...kj->...ik', {x}, {y})", "einsum('ij,ij->j', {x}, {y})", "einsum('...ii->...i', {x})"),
    *("rope({x}, cos({y}), sin({y}))", "rope({x}, {y}[..., :1], {y}[..., 1:2])", "{x} if training else {y}"),
    *("attention({x}, {y}, {y})", "attention({x}, {y}, {y}, sinks={x}[0, :, 0, 0], is_causal=True)"),
    *("attention({x}, {x}, {x}, {y}[..., :1])", "attention({x}, {y}[:, :1], {y}[:, :1], softcap=2.0)"),
    *("scaled_dot_product_attention({x}, {y}, {y})", "scaled_dot_product_attention({y}, {x}, {x}, enable_gqa=True)"),
    *("attention(repeat_interleave({x}, 2, 1), {y}, {y})", "{x} * mean({y}, {d}, True)", "detach({y}) * {x}"),
    *("embedding(arange(2), {x})", "embedding(long({y} > 0.5), {x})"),
    *("float(bitwise_not({x} > 0.5))", *(f"bitwise_{name}({{x}} > 0.5, {{y}} > 0.5)" for name in ("and", "or", "xor"))),
]
LAYER_PARAMS = {
    "Softmax Softmin LogSoftmax GLU Stack Concat Unsqueeze": {"dim": "d"},
    "Flatten": {"start_dim": "d", "end_dim": "e"},
    "Transpose": {"dim0": "d", "dim1": "e"},
    "Unflatten": {"dim": "d", "unflattened_size": "factors"},
    "Reshape View": {"shape": "sizes"},
    "Permute": {"dims": "order"},
    "Threshold": {"threshold": "n", "value": "n"},
    "Linear": {"out_features": "n"},
}


def _by_name(table):
    return {name: value for names, value in table.items() for name in names.split()}


def _call(name):
    is_binary = list(FUNCTIONS[name][0].parameters)[1:2] in (["other"], ["exponent"])
    rest = _by_name(ARGUMENTS).get(name, "{y}" if is_binary else "")
    return f"{name}({{x}}, {rest})" if rest else f"{name}({{x}})"


_WRITTEN_OUT = {
    *("where", "chunk", "split", "unbind", "topk", "sort", "cummax", "cummin", "cat", "concat", "stack", "einsum"),
    "embedding",
    *("attention", "scaled_dot_product_attention", "size", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
}
FORMULAS = [*map(_call, sorted(RULES.keys() - RANDOM - _WRITTEN_OUT - {"len", "numel", "max", "min"})), *OTHERS]
LAYERS = sorted({*FUNCTION_OF, "Linear"} - {"Dropout"})
RESHAPES = ["{x}", "{x}", "transpose({x}, {d}, {e})", "unflatten({x}, {d}, {factors})", "flatten({x}, {d}, {e})"]


def _holes(rng, shape):
    rank, sizes = len(shape), [rng.choice([1, 2, 2, 3, 4, 6, 8]) for _ in range(rng.randrange(3))]
    keys = [":", "0", "-1", "None", "1:", ":2", "::2", "[0, 1]"]
    return {
        "d": rng.randrange(-rank, rank),
        "e": rng.randrange(-rank, rank),
        "n": rng.choice([1, 2, 2, 3]),
        "flag": rng.random() < 0.5,
        "last": shape[-1],
        "order": rng.sample(range(-rank, 0), rank),
        "sizes": rng.choice([rng.sample([*sizes, -1], len(sizes) + 1), [*shape[:-1], -1], [math.prod(shape)]]),
        "factors": rng.sample([*sizes[:2], -1], len(sizes[:2]) + 1),
        "expanded": [2, *(rng.choice([-1, size]) for size in shape)],
        "key": rng.choice(keys),
        "key2": rng.choice(keys),
        "y": "y",
    }


def _draw(rng, case):
    """A model of two Parameters, of which `x` is split and `y` may be, and one node that reads them."""
    size = rng.choice([4, 12])
    rank = 4 if "attention" in case else rng.randint(1, 4)
    shape = [rng.choice([size, size, 2, 4]) for _ in range(rank)]
    split = {"style": "split", "axis": rng.randrange(rank), "parts": rng.choice([1, 1, 2, 3])}
    other = [each if rng.random() < 0.7 else 1 for each in shape[rng.choice([0, 0, 0, 1]) :]]
    plan = {"x": split, "y": rng.choice([None, split, split | {"axis": rng.randrange(rank)}])}
    shapes = {"x": shape, "y": shape if plan["y"] else other}
    holes = _holes(rng, shape)
    if case in LAYERS:
        inputs = ["x", "y"] if case in ("Add", "Subtract", "Multiply", "Divide", "Concat", "Stack") else ["x"]
        params = {name: holes[hole] for name, hole in _by_name(LAYER_PARAMS).get(case, {}).items()}
        node = {"type": case, "inputs": inputs, "params": params}
    else:
        node = {"expr": case.format(x=rng.choice(RESHAPES).format(x="x", **_holes(rng, shape)), **holes)}
    tensors = [{"id": name, "type": "Parameter", "params": {"shape": each}} for name, each in shapes.items()]
    nodes = [*tensors, {"id": "result", **node}]
    return {"modelkiln": 1, "inputs": {"unused": [1]}, "nodes": nodes, "tensor_parallel": plan}


def _shard(tensor, axis, parts, rank):
    return tensor.unflatten(axis, [parts, DEGREE, -1]).select(axis + 1, rank).flatten(axis, axis + 1)


def _run(model, tensors, cotangent):
    tensors = {name: each.clone().requires_grad_() for name, each in tensors.items()}
    result = torch.func.functional_call(model, tensors, torch.zeros(1, dtype=torch.float64))
    if result.requires_grad and cotangent is not None:
        result.backward(cotangent.to(result.dtype))
    gradients = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in tensors.items()}
    return result.detach(), gradients


def _verdict(spec):
    """Compares the ranks with one process, if the check accepts the spec."""
    analysis = analysed(spec, dtype="float64")
    if not analysis.valid:
        return "invalid"
    plan, findings = analysis.plan, Findings()
    inputs = {name: Value(name, each) for name, each in plan.inputs.items()}
    root = Propagation(plan.constraints, plan.dtype, findings).place_graph(plan.root, inputs, (), Site())
    if findings.errors or any(count.value % DEGREE for count in findings.counts):
        return "refused"
    backward = Backward(findings)
    backward.through_graph(root, {"output": COMPLETE}, "", Site())
    if findings.errors:
        return "refused"
    splits = {key: (each.split.axes[0][1], each.split.parts) for key, each, _ in backward.calls if each.split}
    summed = {f"{key}.{name}".rstrip(".") for key, each, _ in backward.calls for name in each.summed_weights}
    placement = root.values[plan.root.results["output"]].shard

    def local(tensor, split, rank):
        return _shard(tensor, *split[:2], rank) if split and tensor is not None else tensor

    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{spec}\n{text}")

    model = module_of(plan)
    whole = {name: torch.rand_like(each) for name, each in model.named_parameters()}
    has_derivative = all(each.code != "no-derivative" for each in analysis.diagnostics)
    cotangent = torch.randn(plan.outputs["output"].shape) if has_derivative else None
    expected, gradients = _run(model, whole, cotangent)
    totals = Counter()
    for rank in range(DEGREE):
        tensors = {name: local(each, splits.get(name), rank) for name, each in whole.items()}
        result, own = _run(model, tensors, local(cotangent, placement, rank))
        assert_close(result, local(expected, placement, rank))
        totals.update({name: own.pop(name) for name in summed})
        for name, gradient in own.items():
            assert_close(gradient, local(gradients[name], splits.get(name), rank))
    for name in summed:
        assert_close(totals[name], gradients[name])
    return "accepted"


def _verdicts(case, draws):
    rng = random.Random(case)
    torch.manual_seed(0)
    return (_verdict(_draw(rng, case)) for _ in range(draws))


@pytest.mark.parametrize("case", ["reshape({x}, {sizes})", "chunk({x}, {n}, {d})[-1]", "{y} * {x}", "Softmax"])
def test_some_draws_are_accepted_and_some_refused(case):
    assert {"accepted", "refused"} <= set(_verdicts(case, 24))


@pytest.mark.integration
@pytest.mark.parametrize("case", [*FORMULAS, *LAYERS])
def test_what_is_accepted_is_right_on_shards(case):
    """Draws until several have been compared: few for a function of each element, and more for the others."""
    wanted, accepted = 1 if case.endswith("({x})") else 6, 0
    for verdict in _verdicts(case, 400):
        if (accepted := accepted + (verdict == "accepted")) == wanted:
            break
    assert accepted or case == "sum({x})"
