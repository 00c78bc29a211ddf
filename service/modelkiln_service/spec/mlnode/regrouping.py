"""Turns the nodes under one path of a flat MLnode graph, such as `stem/conv` and `stem/bn`, into a JSON layer.

A layer has one output and keeps sharing to itself, so a group that needs more stays flat. Layers are used rather than
Block nodes because mlnode keeps the order of their edges.
"""

import json
import re
from collections import Counter, defaultdict

from modelkiln_service.spec.fields import Mapping
from modelkiln_service.spec.literals import escape, unique_name
from modelkiln_service.spec.mlnode.vocabulary import BUILDABLE, MAX_LAYER_DEPTH, UNUSABLE_IDS


def regroup_into_layers(graph: Mapping) -> tuple[Mapping, dict[str, Mapping]]:
    """The graph's new `nodes`, `edges` and `output_node`, and the layers that it uses."""
    regrouper = _Regrouper()
    return regrouper.regroup(graph), regrouper.layers


class _Regrouper:
    def __init__(self) -> None:
        self.layers: dict[str, Mapping] = {}
        self._names: dict[str, str] = {}
        self._depth = 0

    def regroup(self, graph: Mapping) -> Mapping:
        if self._depth >= MAX_LAYER_DEPTH:
            return graph
        groups: defaultdict[str, list[Mapping]] = defaultdict(list)
        for node in graph["nodes"]:
            groups[node["id"].partition("/")[0]].append(node)
        group_of = {node["id"]: name for name, members in groups.items() for node in members}
        entering: defaultdict[str, list[Mapping]] = defaultdict(list)
        exits: defaultdict[str, set[str]] = defaultdict(set)
        exits[group_of[graph["output_node"]]].add(graph["output_node"])
        for edge in graph["edges"]:
            entering[group_of[edge["target"]]].append(edge)
            if group_of[edge["source"]] != group_of[edge["target"]]:
                exits[group_of[edge["source"]]].add(edge["source"])
        shares = Counter(node["shared_id"] for node in graph["nodes"] if "shared_id" in node)
        moved = {
            exit: name
            for name, members in groups.items()
            if _can_be_a_layer(name, members, entering[name], exits[name], shares)
            for exit in exits[name]
        }
        outputs = {name: exit for exit, name in moved.items()}
        nodes, edges = [], []
        for name, members in groups.items():
            if name in outputs:
                layer, feeds = self._layer(name, members, entering[name], outputs[name])
                members, entering[name] = [{"id": name, "type": "custom", "layer": layer}], feeds
            nodes += members
            edges += [{**edge, "source": moved.get(edge["source"], edge["source"])} for edge in entering[name]]
        output = moved.get(graph["output_node"], graph["output_node"])
        return {"nodes": nodes, "edges": edges, "output_node": output}

    def _layer(self, path: str, members: list[Mapping], edges: list[Mapping], output: str) -> tuple[str, list[Mapping]]:
        """The name of the group's layer, and the edges into its one node."""
        local = {node["id"]: node["id"].removeprefix(f"{path}/") for node in members}
        taken = {name.partition("/")[0] for name in local.values()}
        inputs: dict[tuple[str, str | None], str] = {}
        inner_edges = []
        for edge in edges:
            inner = {**edge, "source": local.get(edge["source"]), "target": local[edge["target"]]}
            if edge["source"] not in local:
                feed = edge["source"], inner.pop("source_port", None)
                inner["source"] = inputs.setdefault(feed, unique_name("x", {*taken, *inputs.values()}))
            inner_edges.append(inner)
        nodes = [{"id": name, "type": "Input"} for name in inputs.values()]
        nodes += [{**node, "id": local[node["id"]]} for node in members]
        self._depth += 1
        body = self.regroup({"nodes": nodes, "edges": inner_edges, "output_node": local[output]})
        self._depth -= 1
        if (content := json.dumps(body)) not in self._names:
            title = "".join(word.capitalize() for word in re.split(r"[\W_]+", path))
            wanted = title if title.isidentifier() and title not in BUILDABLE else f"Layer{title}"
            self._names[content] = name = unique_name(wanted, self.layers)
            self.layers[name] = body
        feeds = [
            {"source": source, "target": path, **({"source_port": port} if port else {})} for source, port in inputs
        ]
        return self._names[content], feeds


def _can_be_a_layer(
    name: str, members: list[Mapping], edges: list[Mapping], exits: set[str], shares: Counter[str]
) -> bool:
    if len(exits) != 1 or not name or any(node["id"] == name or node["type"] == "Input" for node in members):
        return False
    if not UNUSABLE_IDS.isdisjoint([name, *(node["id"].removeprefix(f"{name}/") for node in members)]):
        return False
    own_shares = Counter(node["shared_id"] for node in members if "shared_id" in node)
    read = {edge["source"] for edge in edges} | exits
    return all(shares[share] == count for share, count in own_shares.items()) and all(
        node["id"] in read  # A node that leads nowhere may read what depends on the group's own output.
        and not (node["id"] in exits and "outputs" in node)
        and escape(node.get("params")) == node.get("params")  # In a layer, mlnode would substitute for a $.
        for node in members
    )
