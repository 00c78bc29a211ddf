"""The built-in layers and ops, one module a family.

A layer is a public class of its family's module, and nothing else lists it. Making every class takes a tenth of a
second, so a look-up imports the families one by one, commonest first, until it finds the name.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

from modelkiln_service.catalog.component import Component

FAMILIES = (
    "linear",
    "normalisation",
    "embedding",
    "activations",
    "dropout",
    "merging",
    "shaping",
    "convolution",
    "pooling",
    "adaptive_pooling",
    "state",
    "attention",
    "transformer",
    "recurrent",
    "resampling",
    "padding",
    "distances",
    "elementwise_losses",
    "class_losses",
    "ranking_losses",
)


@cache
def layers_of(family: str) -> Mapping[str, type[Component]]:
    module = import_module(f"{__name__}.{family}")
    classes = {name: member for name, member in vars(module).items() if isinstance(member, type)}
    return {name: kind for name, kind in classes.items() if kind.__module__ == module.__name__ and name[0] != "_"}


class _Layers(Mapping[str, type[Component]]):
    def __getitem__(self, name: str) -> type[Component]:
        # Role layers and presets are named in lower case, and looking for one should import nothing.
        for family in FAMILIES if name[:1].isupper() else ():
            if name in layers_of(family):
                return layers_of(family)[name]
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for family in FAMILIES for name in layers_of(family))

    def __len__(self) -> int:
        return sum(len(layers_of(family)) for family in FAMILIES)


LAYERS: Mapping[str, type[Component]] = _Layers()
