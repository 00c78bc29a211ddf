"""The wiring of a spec as a server of release 0.1.0 works it out. Later servers send their own."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

from modelkiln.builder.layers import ALL_COPIES
from modelkiln.builder.values import read_wires
from modelkiln.v1.compiler_pb2 import BlockWiring, Link

Data = Mapping[str, Any]


def default_wiring(model: Data) -> list[BlockWiring]:
    blocks = model.get("blocks", {})
    in_reach = {name for each in (model, *model.get("libraries", ())) for name in each.get("blocks", ())}
    return [_wiring(name, data, {*in_reach, *data.get("blocks", ())}) for name, data in {"": model, **blocks}.items()]


def _wiring(name: str, data: Data, blocks: Container[str]) -> BlockWiring:
    inputs, nodes = list(data.get("inputs") or ["x"]), data.get("nodes", [])
    ids = list(_ids(nodes, inputs))
    wiring, names, previous = BlockWiring(block=name), {*inputs, *ids}, inputs[0]
    for id, node in zip(ids, nodes, strict=True):
        kind = node.get("type", "")
        is_stored = kind.casefold() in ("parameter", "buffer") and kind not in blocks
        wires = read_wires(node.get("inputs", previous if kind and not is_stored else []))
        wiring.nodes.add(id=id, inputs=[_link(port, ref, names) for port, ref in wires])
        # In another letter case, that server takes it for the next node's input.
        previous = previous if is_stored and kind.istitle() else id
    for port, each in (data.get("outputs") or {"output": (inputs[0], *ids)[-1]}).items():
        wiring.outputs.append(_link(port, each["value"] if isinstance(each, dict) else each, names))
    return wiring


def _ids(nodes: list[Data], inputs: list[str]) -> Iterator[str]:
    taken = {*inputs, *(node.get("id") for node in nodes)}
    counts: Counter[str] = Counter()
    for node in nodes:
        kind = node.get("type", "")
        letters = "".join(each for each in unicodedata.normalize("NFKD", kind) if not unicodedata.combining(each))
        stem = re.sub(r"\W+", "_", letters, flags=re.ASCII).strip("_") or "expr"
        name = node.get("id", f"{stem}_{counts[kind]}")
        while "id" not in node and name in taken:
            name += "_"
        counts[kind] += 1
        taken.add(name)
        yield name


def _link(port: str, ref: str, names: Container[str]) -> Link:
    cuts = (ref, ref.rpartition(ALL_COPIES)[0], ref.rsplit(".", 1)[0], ref.rsplit(".", 2)[0])
    source = next((cut for cut in cuts if cut in names), ref)
    return Link(port=port, source=source, selector=ref.removeprefix(source))
