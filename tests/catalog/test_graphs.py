"""Random graphs of catalog entries over an input with free sizes, judged by torch at several values of them."""

import os
import random
from functools import partial

import torch
from torch import nn

from modelkiln_service.catalog import LAYERS
from tests.catalog.agreement import assert_agreement, holds_at, verdict
from tests.catalog.deliberate import accepted_on_purpose, refused_on_purpose
from tests.catalog.draws import Dice, draw
from tests.catalog.judge import Judge
from tests.catalog.mistakes import INPUT_SIZE
from tests.support import analysed

GRAPHS = 8 * int(os.environ.get("MODELKILN_TEST_CASES", "5"))

# These are drawn most, since they are what makes symbolic sizes hard.
RESIZING = ["Conv2d", "ConvTranspose2d", "MaxPool2d", "AvgPool2d", "Upsample", "ZeroPad2d", "PixelUnshuffle"]
RESIZING += ["Add", "Concat", "Flatten", "Split"]
# Their inputs must be indices or lie in a range, their weights come from a first call, or a symbol of 1 differs.
APART = ("Loss", "Embedding", "Unpool", "LPPool", "Lazy", "Squeeze", "Parameter", "Buffer")
NAMES = [name for name in LAYERS if not any(part in name for part in APART)]


class Network(nn.ModuleDict):
    """The torch layers of a graph, which gives every node's result."""

    def __init__(self, nodes, seen):
        super().__init__()
        self.wires, self.seen = {name: wires for name, (_, wires) in nodes.items()}, seen
        for name, (case, _) in nodes.items():
            self[name] = Judge(case)

    def forward(self, tensors):
        values = dict(tensors)
        for name, judge in self.items():
            inputs = {port: values[source] for port, source in self.wires[name].items()}
            self.seen.append(judge.case.but(shapes={port: list(t.shape) for port, t in inputs.items()}))
            if refused_on_purpose(self.seen[-1]):
                raise ValueError("torch must not run this")
            (values[name],) = judge(inputs)
        return [values[name] for name in self]


def fitted(case, shapes):
    """The case on these inputs, with each size param following the axis that it was drawn from."""
    (port, drawn), params = next(iter(case.shapes.items())), dict(case.params)
    for param in filter(INPUT_SIZE.fullmatch, params):
        axes = [size for size, old in zip(shapes[port], drawn, strict=True) if old == params[param]]
        params[param] = axes[-1 if "feat" in param or "channels" not in param else 0] if axes else params[param]
    return case.but(
        params=params, shapes=shapes, dtypes={}, reads=case.reads[:1] if case.type == "Split" else (), left_out=()
    )


def grow(dice, shape):
    """Nodes that torch runs at this shape; sometimes the last is one that it refuses."""
    nodes, shapes = {}, {"x": shape}
    for _ in range(dice.int(5, 40)):
        case = draw(dice.pick(*(RESIZING if dice.chance(65) else NAMES)), dice)
        ranks = [len(each) for each in case.shapes.values()]
        if case.type in ("Add", "Concat"):
            ranks = [len(dice.pick(*shapes.values()))] * len(ranks)
            case = case.but(shapes={port: [0] * ranks[0] for port in case.shapes})
        sources = [[name for name, each in shapes.items() if len(each) == rank] for rank in ranks]
        if not all(sources) or len(nodes) == 7:
            continue
        wires = {port: dice.pick(*names[-3:]) for port, names in zip(case.shapes, sources, strict=True)}
        case = fitted(case, {port: shapes[source] for port, source in wires.items()})
        if refused_on_purpose(case):
            continue
        state, results = verdict(partial(Judge, case), case.tensors())
        if state is None and dice.chance(3):
            return nodes | {"last": (case, wires)}
        if state is not None and 0 < results[0].numel() < 20_000:
            name = f"n{len(nodes)}"
            nodes[name], shapes[name] = (case, wires), list(results[0].shape)
    return nodes


def spec_of(nodes):
    refs = {"x": "x"} | {name: ".".join((name, *case.reads)) for name, (case, _) in nodes.items()}
    return {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["B", 4, "H", "W"]}},
        "nodes": [
            case.node(name, {port: refs[s] for port, s in wires.items()}) for name, (case, wires) in nodes.items()
        ],
        "outputs": {f"out_{name}": refs[name] for name in nodes},
    }


def check(dice):
    """Whether the graph was accepted at some sizes, and its results compared with torch's."""
    drawn = {"B": dice.int(2, 3), "H": dice.pick(8, 12, 9), "W": dice.pick(8, 6, 7)}
    nodes = grow(dice, [drawn["B"], 4, drawn["H"], drawn["W"]])
    if not nodes:
        return False
    print(repr(spec_of(nodes)["nodes"]))
    analysis, compared = analysed(spec_of(nodes)), False
    for sizes in [
        drawn,
        *(
            {name: dice.pick(size, size, size + 1, 2 * size, dice.int(2, 13)) for name, size in drawn.items()}
            for _ in range(3)
        ),
    ]:
        print(f"at {sizes}")
        is_valid, seen = analysis.valid and holds_at(analysis.plan, sizes), []
        tensors = {"x": torch.randn(sizes["B"], 4, sizes["H"], sizes["W"], generator=torch.Generator().manual_seed(0))}
        state, expected = verdict(partial(Network, nodes, seen), tensors)
        if state is None:
            assert not is_valid or any(map(accepted_on_purpose, seen)), f"accepted, and torch says {expected}"
        elif is_valid:
            state = {key.replace(".layer", "", 1): tensor for key, tensor in state.items()}
            assert_agreement(analysis.plan, sizes, state, tensors, expected)
            compared = True
        elif not refused_on_purpose(seen[0], expected) and not any(map(broadcasts, seen)):
            reasons = [d.message for d in analysis.diagnostics if d.is_error] or analysis.plan.constraints.describe()
            raise AssertionError(f"torch runs it, and it is refused: {reasons}")
    return compared


def broadcasts(case):
    """Whether sizes of 1 meet on an axis. They may be symbols, which are never taken to be 1."""
    return len(case.shapes) > 1 and any(1 in sizes for sizes in zip(*map(reversed, case.shapes.values()), strict=False))


def test_constraints_hold_just_where_torch_runs_the_graph():
    assert sum(check(Dice(random.Random(seed))) for seed in range(GRAPHS)) >= GRAPHS // 2
