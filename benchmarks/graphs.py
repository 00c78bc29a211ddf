"""Benchmark models: MLnode files that modelkiln and mlnode both read, and specs that are costly to analyse.

`serial` changes a size or a name, to defeat caches.
"""

from __future__ import annotations

import json
import random
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

Spec: TypeAlias = dict[str, Any]


class _Graph:
    def __init__(self, *input_shape: int | str) -> None:
        self.input_shape = input_shape
        self.nodes: list[dict[str, object]] = [{"id": "input", "type": "Input"}]
        self.edges: list[dict[str, str]] = []
        self.last = "input"

    def add(self, kind: str, *sources: str, **params: object) -> str:
        """Reads the last node, unless sources are named."""
        node = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append({"id": node, "type": kind, "params": params})
        self.edges += [{"source": source, "target": node} for source in sources or [self.last]]
        self.last = node
        return node

    def convolve(self, source: str, channels_in: int, channels_out: int, kernel: int, stride: int = 1) -> str:
        sizes = {"in_channels": channels_in, "out_channels": channels_out, "kernel_size": kernel}
        self.add("Conv2d", source, **sizes, stride=stride, padding=kernel // 2, bias=False)
        return self.add("BatchNorm2d", num_features=channels_out)

    def save(self, path: Path) -> Path:
        document = {"mlnode_schema_version": "1.0", "input_shape": self.input_shape, "output_node": self.last}
        path.write_text(json.dumps(document | {"nodes": self.nodes, "edges": self.edges}))
        return path


def resnet50(folder: Path, serial: int) -> Path:
    """Flat, in 176 nodes."""
    graph = _Graph("B", 3, 224, 224)
    graph.convolve("input", 3, 64, 7, 2)
    graph.add("ReLU")
    graph.add("MaxPool2d", kernel_size=3, stride=2, padding=1)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(blocks):
            shortcut, stride = graph.last, 2 if index == 0 and width > 64 else 1
            graph.convolve(shortcut, channels, width, 1)
            graph.convolve(graph.add("ReLU"), width, width, 3, stride)
            branch = graph.convolve(graph.add("ReLU"), width, 4 * width, 1)
            if index == 0:
                shortcut = graph.convolve(shortcut, channels, 4 * width, 1, stride)
            graph.add("Add", branch, shortcut)
            graph.add("ReLU")
            channels = 4 * width
    graph.add("AdaptiveAvgPool2d", output_size=1)
    graph.add("Flatten")
    graph.add("Linear", in_features=channels, out_features=1000 + serial)
    return graph.save(folder / "resnet50.mlnode.json")


def chain(folder: Path, widths: list[int]) -> Path:
    """Alternating Linear and ReLU layers."""
    graph = _Graph("B", widths[0])
    for width_in, width_out in pairwise(widths):
        graph.add("Linear", in_features=width_in, out_features=width_out)
        graph.add("ReLU")
    return graph.save(folder / "chain.mlnode.json")


def varied_chain(folder: Path, serial: int, layers: int) -> Path:
    """A chain of random widths. No two Linears have one shape, so none is a memo hit."""
    draw, widths, shapes = random.Random(serial).randrange, [64], set()
    while len(shapes) < layers // 2:
        if (shape := (widths[-1], draw(16, 1025))) not in shapes:
            shapes.add(shape)
            widths.append(shape[1])
    return chain(folder, widths)


def transformer(folder: Path, serial: int, *, small: bool) -> Path:
    """124M parameters, unless it is small."""
    graph = _Graph("B", "T")
    graph.add("Embedding", num_embeddings=(1000 if small else 50257) + serial, embedding_dim=768)
    for _ in range(1 if small else 12):
        graph.add("TransformerEncoderLayer", d_model=768, nhead=12, dim_feedforward=3072, batch_first=True)
    return graph.save(folder / "transformer.mlnode.json")


def long_lists(serial: int, count: int = 100) -> Spec:
    """Each param is a list of 800 KB."""
    params = {f"p{n}": "$([0] * 99999)" for n in range(count)}
    return _spec(serial, [{"type": "ReLU"}], params=params)


def many_long_lists(serial: int) -> Spec:
    """450 MB of lists."""
    return long_lists(serial, 560)


def reshapes(serial: int, count: int = 40) -> Spec:
    """One formula, in which each reshape constrains two symbols of its own."""
    inputs = {f"x{n}": {"shape": [f"A{n}", f"B{n}"]} for n in range(count)}
    formula = " + ".join(f"sum(reshape({name}, [-1, 6]))" for name in inputs)
    return _spec(serial, [{"id": "total", "expr": formula}], inputs=inputs)


def long_repeat(serial: int) -> Spec:
    """Each copy works out a long list, so it takes seconds in few steps and little memory."""
    return _spec(serial, [{"type": "ReLU", "repeat": 1000, "when": "$(len([index] * 99999) > 0)"}])


COSTLY = (long_lists, many_long_lists, reshapes, long_repeat)
"""Valid specs of a few kilobytes that ask for much time or memory."""


def overridden(serial: int, count: int, key: str = "n{}.out_features") -> Spec:
    """A chain with an override for each layer."""
    return _spec(serial, _linears(count), overrides={key.format(n): 8 for n in range(count)})


def initialised(serial: int, count: int, key: str = "n{}.weight") -> Spec:
    """A chain with an init key for each layer."""
    return _spec(serial, _linears(count), init={key.format(n): "zeros" for n in range(count)})


def tied(serial: int, count: int) -> Spec:
    """A chain in which each layer's weight is tied to that of the one before."""
    first, *others = _linears(count)
    return _spec(serial, [first, *(node | {"tie": {"weight": f"n{n}.weight"}} for n, node in enumerate(others))])


def constrained(serial: int, count: int) -> Spec:
    """Each node asks more of the product of two symbols than the one before."""
    nodes: list[Spec] = [{"id": f"n{n}", "expr": f"flatten(x)[{n + 1}]"} for n in range(count)]
    return _spec(serial, nodes, inputs={"x": {"shape": ["A", "B"]}}, outputs={each["id"]: each["id"] for each in nodes})


def save(spec: Spec, folder: Path) -> Path:
    (path := folder / "model.json").write_text(json.dumps(spec))
    return path


def _spec(serial: int, nodes: list[Spec], **keys: object) -> Spec:
    return {"modelkiln": 1, "name": f"model{serial}", "inputs": {"x": {"shape": ["B", 4]}}, "nodes": nodes} | keys


def _linears(count: int) -> list[Spec]:
    return [{"id": f"n{n}", "type": "Linear", "params": {"out_features": 4}} for n in range(count)]
