"""Random MLnode files that use the whole format at once. Every value in them is [B, 3, width]."""

from typing import NamedTuple

ODD_IDS = ["a b", "x", "0", "in:1", "é", "index", "B", "fc", "output", "input", "n", "class", "a-b", "$n"]


class Value(NamedTuple):
    source: str
    port: str | None
    width: int


class RandomFile:
    def __init__(self, rng):
        self.rng, self.layers, self.blocks = rng, {}, {}
        shape = [rng.choice(["B", "B", 2, "batch"]), rng.choice([3, 3, "Seq"]), 4]
        graph = _Graph(self, [4] * rng.randint(1, 2), depth=0).written()
        self.model = {"mlnode_schema_version": "1.1", "input_shape": shape, "custom_layers": self.layers, **graph}


class _Graph:
    def __init__(self, file, widths, depth, has_params=False):
        self.file, self.rng, self.depth, self.has_params = file, file.rng, depth, has_params
        self.nodes, self.edges, self.values = [], [], []
        self.inputs = [self.add("Input", [], width).source for width in widths]
        steps = [self.dense, self.activation, self.arithmetic, self.concat, self.split, self.reduced, self.ported]
        steps += [self.rearranged, *([self.block, self.block, self.layer] if depth < 3 else [])]
        for _ in range(self.rng.randint(1, 6 - depth)):
            self.rng.choice(steps)()
        self.output = self.dense(self.values[-1]) if self.values[-1].port else self.values[-1]

    def written(self):
        self.rng.shuffle(self.edges)
        layers = [node for node in self.nodes if node["type"] != "Input"]
        self.rng.shuffle(layers)
        nodes = [*layers[:1], *(node for node in self.nodes if node["type"] == "Input"), *layers[1:]]
        return {"nodes": nodes, "edges": self.edges, "output_node": self.output.source}

    def add(self, kind, operands, width, params=None, ports=(), **more):
        name = self.rng.choice(ODD_IDS)
        if self.rng.random() < 0.7 or any(node["id"] == name for node in self.nodes):
            name = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append({"id": name, "type": kind, "params": params or {}, **more})
        for value, port in zip(operands, ports or [None] * len(operands), strict=True):
            self.edges.append({"source": value.source, "target": name, "source_port": value.port, "target_port": port})
        self.values.append(Value(name, None, width))
        return self.values[-1]

    def pick(self, count=1):
        """Values of one width."""
        first = self.rng.choice(self.values[-2:])
        return [first, *self.rng.choices([value for value in self.values if value.width == first.width], k=count - 1)]

    def dense(self, value=None):
        value, width = value or self.pick()[0], self.rng.choice([2, 4, 4, 6])
        params = {"in_features": value.width, "out_features": width}
        if self.rng.random() < 0.3:
            return self.add("Linear", [value], width, params, shared_id=f"s{value.width}{width}")
        if self.has_params:
            params |= {"out_features": f"${{n * {width} // 2}}", "bias": "$bias"}
        return self.add("Linear", [value], width, params)

    def activation(self):
        (value,) = self.pick()
        kind, params = self.rng.choice(
            [("Tanh", {}), ("Softmax", {"dim": 1}), ("LayerNorm", {"normalized_shape": value.width})]
        )
        is_aliased = self.rng.random() < 0.2
        result = self.add(kind, [value], value.width, params, outputs=["only"] if is_aliased else None)
        self.values[-1] = result._replace(port="only" if is_aliased else None)

    def arithmetic(self):
        operands = self.pick(self.rng.randint(1, 3))
        self.add(self.rng.choice(["Add", "Subtract", "Multiply"]), operands, operands[0].width)

    def concat(self):
        operands = self.rng.choices(self.values, k=2)
        self.add("Concat", operands, sum(value.width for value in operands), self.rng.choice([{}, {"dim": 2}]))

    def split(self):
        (value,) = self.pick()
        sizes = [1, value.width - 1] if value.width > 1 else [1]
        names = ["q", "0"][: self.rng.randint(1, len(sizes))]
        source = self.add("Split", [value], 0, {"split_size_or_sections": sizes, "dim": -1}, outputs=names).source
        self.values[-1:] = [Value(source, name, size) for name, size in zip(names, sizes, strict=False)]

    def reduced(self):
        operands, reduction = self.pick(2), self.rng.choice(["add", "concat", "stack"])
        width = operands[0].width * (1 if reduction == "add" else 2)
        result = self.add("Sigmoid", operands, width, reduction=reduction)
        if reduction == "stack":
            self.add("Flatten", [self.values.pop()], result.width, {"start_dim": 2})

    def ported(self):
        operands = self.pick(self.rng.randint(1, 3))
        width, is_labelled = operands[0].width, self.rng.random() < 0.5
        if len(operands) == 2 and self.rng.random() < 0.5:
            params = {"in1_features": width, "in2_features": width, "out_features": 4}
            self.add("Bilinear", operands, 4, params, ("input2", "input1") if is_labelled else ())
        else:
            params = {"embed_dim": width, "num_heads": 1, "batch_first": self.rng.random() < 0.5}
            ports = ("query", "value", "key")[: len(operands)] if is_labelled else ()
            self.add("MultiheadAttention", operands, width, params, ports)

    def rearranged(self):
        (value,) = self.pick()
        there, back = self.rng.choice(
            [
                (("Transpose", {"dim0": 1, "dim1": -1}), ("Permute", {"dims": [0, 2, 1]})),
                (("Unsqueeze", {"dim": -2}), ("Squeeze", {"dim": 2})),
                (("Transpose", {}), ("Transpose", {})),
            ]
        )
        self.add(there[0], [value], value.width, there[1])
        self.add(back[0], [self.values.pop()], value.width, back[1])

    def block(self):
        (value,) = self.pick()
        inner = _Graph(self.file, [value.width], self.depth + 1)
        body = {"input_node": inner.inputs[0], **inner.written()}
        how = {"block": body}
        if self.rng.random() < 0.4:
            how = {"block_ref": f"b{len(self.file.blocks)}"}
            self.file.blocks[how["block_ref"]] = body
        for _ in range(self.rng.randint(1, 2)):
            self.add("Block", [value], inner.output.width, **how)

    def layer(self):
        operands = self.pick(self.rng.randint(1, 2))
        inner = _Graph(self.file, [value.width for value in operands], self.depth + 1, has_params=True)
        name = f"L{len(self.file.layers)}"
        declared = {"n": {"type": "int"}, "bias": {"type": "bool", "default": True}}
        self.file.layers[name] = {"params": declared, **inner.written()}
        params = {"n": "$n" if self.has_params else 2, **self.rng.choice([{}, {"bias": False}])}
        ports = inner.inputs[::-1] if self.rng.random() < 0.5 else ()
        shared = name if self.rng.random() < 0.4 and not self.has_params else None
        for _ in range(self.rng.randint(1, 2)):
            self.add("custom", operands, inner.output.width, params, ports, layer=name, shared_id=shared)
