"""Random nests of blocks, repeats and skips, judged by an interpreter that is too plain to share their mistakes."""

import random

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from tests.support import module_of, planned

FORMULAS = {"a - 2 * b": lambda a, b: a - 2 * b, "tanh(a) * b + 1": lambda a, b: a.tanh() * b + 1}
LAYERS = {"Tanh": (1, torch.tanh), "Softsign": (1, lambda a: a / (1 + a.abs())), "Subtract": (2, torch.sub)}


def draw_block(rng, blocks):
    inputs = rng.sample(["x", "y", "layer"], rng.randint(1, 3))
    refs, nodes = list(inputs), []
    for name in rng.sample(["a", "b", "z", "h", "size", "x_2"], rng.randint(1, 5)):
        kind = rng.choice([*FORMULAS, *LAYERS, *blocks, *blocks])
        ports = ["a", "b"] if kind in FORMULAS else blocks[kind]["inputs"] if kind in blocks else range(LAYERS[kind][0])
        wires = [rng.choice(refs[-2:] if rng.random() < 0.5 else refs) for _ in ports]
        node = {"id": name, "expr": kind, "inputs": dict(zip(ports, wires, strict=True))}
        node = node if kind in FORMULAS else {"id": name, "type": kind, "inputs": wires}
        refs.append(name)
        if rng.random() < 0.15:
            node["when"] = False
        else:
            refs += [f"{name}.{port}" for port in blocks.get(kind, {}).get("outputs", ())]
            if rng.random() < 0.5:
                node |= {"repeat": rng.randint(1, 3), "chain": rng.random() < 0.7}
                if rng.random() < 0.3:
                    refs.append(f"{name}.0")
        nodes.append(node)
        if "repeat" in node and rng.random() < 0.3:
            nodes.append({"id": f"all_{name}", "expr": f"sum(stack({name}[:]), 0)"})
            refs.append(f"all_{name}")
    outputs = {name: rng.choice(refs[-4:]) for name in rng.sample(["x", "y", "out"], rng.randint(1, 3))}
    return {"inputs": {name: {"shape": ["B", 2]} for name in inputs}, "nodes": nodes, "outputs": outputs}


def interpret(block, blocks, arguments):
    values = dict(zip(block["inputs"], arguments, strict=True))
    for node in block["nodes"]:
        name, kind = node["id"], node.get("type") or node["expr"]
        if name.startswith("all_"):
            values[name] = sum(values[name.removeprefix("all_") + "[:]"])
            continue
        given = [values[ref] for ref in (node["inputs"].values() if "expr" in node else node["inputs"])]
        firsts = []
        for _ in range(node.get("repeat", 1) if node.get("when", True) else 0):
            if kind in blocks:
                results = interpret(blocks[kind], blocks, given)
            else:
                results = {"output": (FORMULAS.get(kind) or LAYERS[kind][1])(*given)}
            firsts.append(next(iter(results.values())))
            values |= {f"{name}.{port}": value for port, value in results.items()}
            if node.get("chain"):
                given[0] = firsts[-1]
                ports = blocks[kind]["inputs"] if kind in blocks else given
                given = [results.get(port, value) for port, value in zip(ports, given, strict=True)]
        firsts = firsts or given[:1]
        values |= {name: firsts[-1], f"{name}.0": firsts[0], f"{name}[:]": firsts}
    return {name: values[ref] for name, ref in block["outputs"].items()}


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_the_module_computes_what_the_spec_says(first_seed):
    for seed in range(first_seed, first_seed + 25):
        rng, blocks = random.Random(seed), {}
        for name in ("Inner", "Outer"):
            blocks[name] = draw_block(rng, blocks)
        model = draw_block(rng, blocks)
        inputs = list(torch.randn(len(model["inputs"]), 3, 2, generator=torch.Generator().manual_seed(seed)).double())
        expected = tuple(interpret(model, blocks, inputs).values())
        plan = planned({"modelkiln": 1, "blocks": blocks, **model})
        flat = planned(flatten(plan))
        assert plan_digest(flat) == plan_digest(plan), seed
        modules = [module_of(plan), module_of(flat)]
        for module in modules if seed % 10 else [*modules, torch_compat.script(modules[0])]:
            torch.testing.assert_close(module(*inputs), expected if len(expected) > 1 else expected[0], msg=str(seed))
