"""Random graphs that the check accepts give one process's outputs and gradients on two gloo ranks, which run this file.

They mix shards with whole values through blocks, repeats and shared weights, where a gradient is easily summed twice.
"""

import copy
import itertools
import random
import sys
from collections import Counter

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from modelkiln import tensor_parallel_plan
from tests.client.helpers import torchrun
from tests.support import analysed, module_of
from tests.tensor_parallel.test_checks import linear

WIDTH = 8
# What a node reads and gives: w is whole, s is a shard, and n is whole with one feature, so that it broadcasts.
FORMULAS = {
    "tanh({0})": ["w w", "s s", "n n"],
    "{0} * {1}": ["ww w", "ss s", "nn n", "sn s", "ns s", "sn s", "wn w"],
    "{0} + detach({1})": ["sn s", "wn w"],
    "mean({0}, -1, True)": ["w n"],
}
LAYERS = [
    ("Linear", "columns", ["w s", "n s"]),
    ("Linear", "rows", ["s w", "s n", "w w"]),
    ("Linear", "gathered_columns", ["w w", "w n"]),
    ("Linear", None, ["w w", "w n", "n n"]),
    ("LayerNorm", "gathered", ["s s"]),
    ("LayerNorm", None, ["w w"]),
    ("Identity", None, ["n n", "n n", "s s"]),
    ("Multiply", None, ["sn s", "wn w"]),
    ("Parameter", {"style": "split", "axis": -1}, [" s"]),
    ("Parameter", None, [" n", " w"]),
]


def draw_block(rng, inputs, blocks, depth):
    """The block, and the kind of each of its values."""
    kinds, nodes, plan, weighted = dict(inputs), [], {}, []
    for name in (f"n{number}" for number in range(rng.randint(3, 7))):
        if depth and rng.random() < 0.25:
            read = rng.sample(sorted(kinds), min(len(kinds), 3))
            inner, own = draw_block(rng, {f"in{n}": kinds[each] for n, each in enumerate(read)}, blocks, depth - 1)
            blocks[block_name := f"Block{len(blocks)}"] = inner
            node, given = {"type": block_name, "inputs": read}, list(own.values())[-1]
            node |= {"repeat": 2, "chain": False} if rng.random() < 0.2 else {}
        else:
            options = [(text, None, each) for text, each in FORMULAS.items()] + LAYERS
            usable = [(*option[:2], *each.split(" ")) for option in options for each in option[2]]
            what, style, wanted, given = rng.choice([each for each in usable if set(each[2]) <= {*kinds.values()}])
            read = [rng.choice([each for each in kinds if kinds[each] == kind][-2:]) for kind in wanted]
            width = 1 if given == "n" else WIDTH
            params = {"Linear": {"out_features": width}, "Parameter": {"shape": [1, width]}}.get(what, {})
            node = (
                {"expr": what.format(*read)} if what in FORMULAS else {"type": what, "inputs": read, "params": params}
            )
            plan |= {name: style} if style else {}
            if params:
                twins = [each for each in weighted if each["params"] == params]
                if twins and rng.random() < 0.2:
                    twin, way = rng.choice(twins), rng.choice(["tie", "share", "attribute"])
                    target = twin["id"] + ".weight" * (what == "Linear")
                    node[way] = (
                        {"weight": target} if way == "tie" else twin.setdefault(way, f"one{rng.randrange(9999)}")
                    )
                weighted.append(node)
        node["id"], kinds[name] = name, given
        nodes.append(node)
    return {"inputs": {name: {} for name in inputs}, "nodes": nodes, "tensor_parallel": plan}, kinds


def draw_model(rng):
    blocks = {}
    model, kinds = draw_block(rng, {"x": "w", "wide": "s", "narrow": "n"}, blocks, 2)
    model["nodes"][:0] = [linear("wide", WIDTH, inputs="x"), linear("narrow", 1, inputs="x")]
    model["tensor_parallel"]["wide"] = "columns"
    outputs = {}
    for name in list(kinds)[-3:]:
        model["nodes"].append(linear(f"{name}_end", 2, inputs=name))
        model["tensor_parallel"] |= {f"{name}_end": "rows"} if kinds[name] == "s" else {}
        outputs[f"{name}_out"] = f"{name}_end"
    return {**model, "modelkiln": 1, "inputs": {"x": ["B", WIDTH]}, "blocks": blocks, "outputs": outputs}


def results(model, x):
    x = x.clone().requires_grad_()
    outputs = model(x)
    sum(each.sin().sum() for each in outputs).backward()
    gradients = {name: each.grad for name, each in (("x", x), *model.named_parameters())}
    return outputs, {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()
    }


def compare(wanted):
    mesh, verdicts = init_device_mesh("cpu", (2,)), Counter()
    for seed in itertools.takewhile(lambda _: verdicts["accepted"] < wanted, range(20 * wanted)):
        spec = draw_model(random.Random(seed))
        analysis = analysed(spec, dtype="float64", tensor_parallel=2)
        verdicts[verdict := next((each.code for each in analysis.diagnostics if each.is_error), "accepted")] += 1
        if verdict == "accepted":
            torch.manual_seed(seed)
            whole, x = module_of(analysis.plan), torch.randn(3, WIDTH, dtype=torch.float64)
            for parameter in whole.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
            model = copy.deepcopy(whole)
            parallelize_module(model, mesh, tensor_parallel_plan(model))
            torch.testing.assert_close(results(model, x), results(whole, x), msg=f"seed {seed}: {{}}".format)
    distributed.destroy_process_group()
    assert verdicts["accepted"] == wanted, verdicts
    assert verdicts["wrong-on-shard"], verdicts


@pytest.mark.integration
def test_what_is_accepted_is_right_on_two_ranks(server_address):
    torchrun("-m", __name__, 50, server=server_address)


if __name__ == "__main__":
    compare(int(sys.argv[1]))
