"""Training-step benchmarks: a loaded module beside the same model written by hand, with the same weights."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks import by_hand, graphs
from benchmarks.harness import EXAMPLES, Bench, Line, compared


def training(bench: Bench) -> Iterator[Line]:
    side, depth, nodes = (32, 1, 20) if bench.small else (224, 30, 1000)
    resnet = bench.kiln.load(EXAMPLES / "resnet50.yaml")
    yield _step(bench, "ResNet-50", resnet, by_hand.ResNet50(), torch.randn(2, 3, side, side))
    llama = bench.kiln.load(EXAMPLES / "llama.yaml", overrides={"depth": depth})
    yield _step(bench, "llama", llama, by_hand.Llama(depth), torch.randint(49152, (1, 128)))
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index in range(1, nodes, 2):
        layers |= {f"linear_{index}": nn.Linear(32, 32), f"relu_{index + 1}": nn.ReLU()}
    chain = bench.kiln.load(graphs.chain(bench.scratch, [32] * (nodes // 2 + 1)))
    name = f"a chain of {nodes:,} small layers"
    yield _step(bench, name, chain, nn.Sequential(layers), torch.randn(8, 32), brief=True)


def _step(bench: Bench, name: str, loaded: nn.Module, written: nn.Module, x: torch.Tensor, brief: bool = False) -> Line:
    written.load_state_dict(loaded.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), written(x), rtol=1e-3, atol=1e-3)

    def step(model: nn.Module) -> None:
        model.zero_grad()
        model(x).sum().backward()

    ours, theirs = bench.medians(lambda: partial(step, loaded), lambda: partial(step, written), brief=brief)
    return compared(f"Forward and backward of {name}", ours, theirs, "written by hand", 1.03)
