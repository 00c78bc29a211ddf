"""Benchmark models, as MLnode files that modelkiln and mlnode both read. `serial` changes a size, to defeat caches."""

from __future__ import annotations

import json
import random
from itertools import pairwise
from pathlib import Path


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
