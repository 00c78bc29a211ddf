"""A forward dataflow pass over the expanded model, through its blocks and repeats."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from modelkiln_service.plan.model import Expression, Graph, Layer, Placed, Ref, Repeat, join

T = TypeVar("T")
Transfer: TypeAlias = Callable[[Placed, Mapping[Ref, T]], Mapping[str, T]]
"""From a layer or formula, and the values so far in its graph, to its own values by port. It may leave some out."""


def propagate(
    graph: Graph, inputs: Mapping[str, T], transfer: Transfer[T], path: str = "", key: str = ""
) -> dict[str, T]:
    """The values of a valid graph's outputs. `transfer` is called in running order."""
    values = {Ref(name): value for name, value in inputs.items()}
    for outer in graph.steps:
        is_repeat = isinstance(outer.operation, Repeat)
        parent_path, parent_key = (join(path, outer.id), join(key, outer.attribute)) if is_repeat else (path, key)
        for index, step in enumerate(outer.contents if is_repeat else [outer]):
            place = join(parent_path, step.id), join(parent_key, step.attribute)
            if isinstance(step.operation, Layer | Expression):
                results = transfer(Placed(*place, step.operation, step), values)
            else:
                assert isinstance(step.operation, Graph)
                given = {
                    port: values[ref] for port, ref in step.inputs.items() if isinstance(ref, Ref) and ref in values
                }
                results = propagate(step.operation, given, transfer, *place)
            values |= {Ref(outer.id, port, index if is_repeat else None): value for port, value in results.items()}
    return {name: values[ref] for name, ref in graph.results.items() if ref in values}
