"""Where a model's tensors go in its spec: the node that holds each key, and its ties, sharing and settings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Set

from modelkiln_service.capture.graph import Graph, GraphNode, Setting
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.program import Call, ancestors, is_within, relative
from modelkiln_service.capture.trace import TensorRecord
from modelkiln_service.spec.model import Value

SHARE = Setting("share")
_TRAINABLE = Setting("trainable")

InitOf = Callable[[str, TensorRecord], Value]
"""By a tensor's key. None leaves it to the layer's default, or to the model's patterns."""


class State:
    """`calls` are those that are nodes. A module in `unshared` has its tensors tied, though it has several paths."""

    def __init__(self, calls: Iterable[Call], held: HeldTensors, unshared: Set[str], init_of: InitOf) -> None:
        self.held, self.init_of = held, init_of
        modules = {call.path: call.module for call in calls}
        self.shared: dict[str, str] = {}
        """For each path of a module that is shared, the first."""
        for module in {id(each): each for each in modules.values()}.values():
            is_whole = (
                len(module.paths) > 1 and modules.keys() >= set(module.paths) and unshared.isdisjoint(module.paths)
            )
            if (
                is_whole
                and held.under(module.paths[0])
                and not any(self.shared.keys() & set(ancestors(each)) for each in module.paths)
            ):
                self.shared |= dict.fromkeys(module.paths, module.paths[0])
        self.loose: defaultdict[str, list[str]] = defaultdict(list)
        """By a call's path, the keys that no call within it has."""
        self._ties: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for key, record in held.saved.items():
            self.loose[next((path for path in ancestors(key) if path in modules), "")].append(key)
            if self.first_key(key) == key and (owner := self.first_key(record.keys[0])) != key:
                path = next((path for path in ancestors(key) if path in modules and is_within(owner, path)), "")
                self._ties[path].append((key, owner))

    def first_key(self, key: str) -> str:
        """The same key in the first path of its shared module."""
        path = next((path for path in ancestors(key) if path in self.shared), None)
        return key if path is None else self.shared[path] + key[len(path) :]

    def tensor_node(self, record: TensorRecord, key: str, name: str) -> GraphNode:
        is_parameter = record.kind == "parameter"
        node = GraphNode("Parameter" if is_parameter else "Buffer", name, has_tensors=record.persistent)
        params: dict[str, Value] = {
            "shape": record.shape,
            "dtype": record.dtype if self.held.keeps_dtype(record) else None,
        }
        params |= {"allow_empty": 0 in record.shape} if is_parameter else {"persistent": record.persistent}
        node.settings = {Setting("params", name): value for name, value in params.items()}
        defaults = {"dtype": None, "allow_empty": False, "persistent": True}
        node.defaults = {Setting("params", name): value for name, value in defaults.items()}
        self.add_tensors(node, {"": (key, record)})
        return node

    def add_tensors(self, node: GraphNode, tensors: dict[str, tuple[str, TensorRecord]]) -> None:
        """Sets the initialisers and `trainable` of a node's own tensors, which are by name."""
        for name, (key, record) in tensors.items():
            if (init := self.init_of(self.first_key(key), record)) is not None:
                node.settings[Setting("init", name)] = init
        trained = {name: record.trainable for name, (_, record) in tensors.items() if record.kind == "parameter"}
        frozen = {name: False for name, is_trained in trained.items() if not is_trained}
        node.settings[_TRAINABLE] = not frozen or (frozen if len(frozen) < len(trained) else False)
        node.defaults[_TRAINABLE] = True

    def add_ties(self, graph: Graph, path: str) -> None:
        first = self.first_key(f"{path}.")[:-1] if path else ""
        ties = self._ties.get(first, [])
        holders = {node.name: node for node in reversed(graph.nodes) if node.has_tensors}
        for key, owner in ((relative(key, first), relative(owner, first)) for key, owner in ties):
            if name := next((name for name in (key, *ancestors(key)) if name in holders), None):
                holders[name].tie[key[len(name) + 1 :] or "weight"] = owner
