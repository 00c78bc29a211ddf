"""One use of one layer, which can be written as a spec and given data."""

from dataclasses import dataclass, field, replace

import torch

# These take probabilities, variances or rates, or raise their input to a power.
POSITIVE = ("BCE", "KLDiv", "Poisson", "Gaussian", "LPPool")


@dataclass(frozen=True)
class Case:
    type: str
    params: dict
    shapes: dict
    """By port. A size may be the name of a symbol."""
    dtypes: dict = field(default_factory=dict)
    """By port, where it is not the compile dtype."""
    reads: tuple = ()
    """The output ports that the model returns. With none, it returns the default one."""
    dtype: str = "float32"
    left_out: tuple = ()
    """Params that torch is given, and the spec leaves to be inferred."""
    mistyped: bool = False
    """Whether a param was given a value of a type that torch does not document."""

    def but(self, **changes):
        return replace(self, **changes)

    def dtype_of(self, port):
        return self.dtypes.get(port, self.dtype)

    def at(self, sizes):
        return self.but(shapes={port: [sizes.get(n, n) for n in shape] for port, shape in self.shapes.items()})

    def node(self, name, wires):
        params = {param: value for param, value in self.params.items() if param not in self.left_out}
        is_variadic = all(port.isdigit() for port in wires)
        return {
            "id": name,
            "type": self.type,
            "params": params,
            "inputs": list(wires.values()) if is_variadic else wires,
        }

    def spec(self):
        """A model of this one layer. Every model needs an input, so a layer that takes none gets one unused."""
        inputs = {f"in_{port}": {"shape": shape, "dtype": self.dtype_of(port)} for port, shape in self.shapes.items()}
        return {
            "modelkiln": 1,
            "inputs": inputs or {"unused": {"shape": [1]}},
            "nodes": [self.node("layer", {port: f"in_{port}" for port in self.shapes})],
            "outputs": {f"out_{port}": f"layer.{port}" for port in self.reads} or {"out": "layer"},
        }

    def tensors(self, sizes=None):
        """Seeded data by port, in which every index, offset and length is in range."""
        generator = torch.Generator().manual_seed(0)
        case = self.at(sizes or {})
        return {port: case._tensor(port, generator) for port in self.shapes}

    def arguments(self, sizes=None):
        """What the model of `spec` is called with."""
        return list(self.tensors(sizes).values()) or [torch.zeros(1, dtype=getattr(torch, self.dtype))]

    def _tensor(self, port, generator):
        shape, dtype = self.shapes[port], getattr(torch, self.dtype_of(port))
        if dtype.is_floating_point:
            values = torch.rand(shape, generator=generator)
            return (0.1 + 0.8 * values if self.type.startswith(POSITIVE) else 4 * values - 2).to(dtype)
        values = torch.randint(self._index_limit(port), shape, generator=generator)
        if port == "offsets" and len(shape) == 1 and self.shapes.get("input"):
            values = torch.linspace(0, self.shapes["input"][0], shape[0]).long()
        elif port == "lengths" and len(sequence := self.shapes.get("input", [])) == 3:
            values = 1 + torch.randint(sequence[bool(self.params.get("batch_first"))], shape, generator=generator)
        elif port.endswith("lengths"):
            values = torch.ones(shape)
            if port == "target_lengths" and len(joined := self.shapes.get("targets", [])) == 1:
                values.view(-1)[0] += joined[0] - values.numel()
        elif port.endswith("mask") and shape:
            values[..., 0] = 0
        return values.to(dtype)

    def _index_limit(self, port):
        limit = self.params.get("num_embeddings", self.params.get("n_classes"))
        if type(limit) is int and limit > 0:
            return limit
        has_one_class = port.startswith("target") and 1 in next(iter(self.shapes.values()))
        return 1 if has_one_class or port == "indices" else 2
