"""Seeded uses of every formula function on tensors of dynamic sizes, and models that hold several side by side."""

import random
from collections import defaultdict
from functools import cache

import torch

from tests.formulas.cases import TEMPLATES, fill
from tests.support import analysed

INPUTS = {
    **{name: {"shape": ["B", "T", 4]} for name in "xyz"},
    "m": {"shape": ["B", "T", 4], "dtype": "bool"},
    "i": {"shape": ["B", "T", 4], "dtype": "int64"},
    "j": {"shape": [3], "dtype": "int64"},
    "e": {"shape": [2, "E"], "dtype": "int64"},
}
_TRIES = 20


def spec_of(formulas):
    """Each output is named for its formula's place in the list."""
    # NumPy has no bfloat16 to take from ONNX Runtime.
    texts = [f"float({text})" if "bfloat16" in text else text for text in formulas]
    nodes = [{"id": f"f{index}", "expr": text} for index, text in enumerate(texts)]
    return {"modelkiln": 1, "inputs": INPUTS, "nodes": nodes, "outputs": {f"of_{n['id']}": n["id"] for n in nodes}}


@cache
def constraints_of(text):
    """None for a formula that is not valid, or that fixes a size."""
    analysis = analysed(spec_of([text]))
    if not analysis.valid or analysis.plan.constraints.definitions:
        return None
    return tuple(analysis.plan.constraints.describe())


def uses_of(name, seed):
    """A valid formula from each of the function's templates that has one."""
    dice = random.Random(f"{name} {seed}")
    for template in TEMPLATES[name]:
        drawn = [*(fill(template, dice.choice) for _ in range(_TRIES)), fill(template, lambda pool: pool[0])]
        if text := next((text for text in drawn if constraints_of(text) is not None), None):
            yield text


def grouped(formulas):
    """Formulas share a model only if they allow the same sizes, so each is tried at its own least."""
    groups = defaultdict(list)
    for text in dict.fromkeys(formulas):
        groups[constraints_of(text)].append(text)
    return [group[start : start + 40] for group in groups.values() for start in range(0, len(group), 40)]


def inputs_at(sizes, magnitude):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: [sizes.get(size, size) for size in each["shape"]] for name, each in INPUTS.items()}
    floats = [magnitude * torch.randn(shapes[name], generator=generator) for name in "xyz"]
    limit = min(shapes["x"])
    indices = [torch.randint(limit, shapes[name], generator=generator) for name in "ije"]
    return [*floats, torch.rand(shapes["m"], generator=generator) < 0.5, *indices]
