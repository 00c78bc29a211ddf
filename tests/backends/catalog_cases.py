"""A use of each catalog entry with every axis dynamic that can be, and models that hold several side by side."""

from functools import cache
from itertools import islice

import torch

from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.component import Component
from tests.catalog.examples import examples
from tests.support import analysed, planned

_TRANSPOSED = [f"{lazy}ConvTranspose{axes}d" for lazy in ("", "Lazy") for axes in (1, 2, 3)]

# Where an axis must have a fixed size. Torch decides that as it exports, so the catalog does not declare it.
FIXED_SIZES = {
    (name, format_name): condition
    for names, format_names, condition in (
        (["RNN"], ["pt2", "onnx"], "with a fixed length"),
        (["Split"], ["pt2", "onnx"], "with a fixed number of pieces"),
        (["FractionalMaxPool2d", "FractionalMaxPool3d"], ["pt2"], "with fixed sizes"),
        (_TRANSPOSED, ["onnx"], "unless `output_size` makes the padding dynamic"),
    )
    for name in names
    for format_name in format_names
}


@cache
def case_of(name, format_name, seed=0):
    """The richest of a few examples that the format is said to hold, or None."""
    held = (case for case in _candidates(name, seed) if not obstacle(case, format_name))
    case = max(islice(held, 4), key=lambda case: sum(map(len, case.shapes.values())), default=None)
    return case if case is None or (name, format_name) in FIXED_SIZES else _with_symbols(case)


def obstacles(name, format_name):
    if LAYERS[name].format_obstacle is Component.format_obstacle:
        return []
    return sorted({reason for case in _candidates(name) if (reason := obstacle(case, format_name))})


@cache
def _candidates(name, seed=0):
    count = 4 if LAYERS[name].format_obstacle is Component.format_obstacle else 12
    return list(islice(examples(name), seed * count, (seed + 1) * count))


def _with_symbols(case):
    for size in dict.fromkeys(size for shape in case.shapes.values() for size in shape if size > 1):
        symbol = f"{case.type}_{size}"
        trial = case.but(
            shapes={port: [symbol if n == size else n for n in shape] for port, shape in case.shapes.items()}
        )
        analysis = analysed(trial.spec())
        if analysis.valid and not analysis.plan.constraints.definitions:
            case = trial
    return case


def obstacle(case, format_name):
    (placed,) = planned(case.spec()).walk()
    return placed.operation.component.format_obstacle(format_name, placed.operation.inputs)


def side_by_side(cases):
    spec = {"modelkiln": 1, "inputs": {"unused": {"shape": [1]}}, "nodes": [], "outputs": {}}
    for case in cases:
        name = case.type
        wires = {port: f"{name}_{port}" for port in case.shapes}
        spec["inputs"] |= {wires[p]: {"shape": shape, "dtype": case.dtype_of(p)} for p, shape in case.shapes.items()}
        spec["nodes"].append(case.node(name.lower(), wires))
        spec["outputs"] |= {f"{name}_out_{port}": f"{name.lower()}.{port}".rstrip(".") for port in case.reads or [""]}
    return planned(spec)


def inputs_at(cases, sizes, magnitude):
    """For `side_by_side`. Probabilities stop at 1, and logits take either sign."""

    def scaled(case, port, tensor):
        if not tensor.is_floating_point():
            return tensor
        if case.type == "BCEWithLogitsLoss" and port == "input":
            return (4 * tensor - 2) * magnitude
        return (tensor * magnitude).clamp_max(1) if case.type.startswith("BCE") else tensor * magnitude

    return [torch.zeros(1), *(scaled(case, *each) for case in cases for each in case.tensors(sizes).items())]
