"""Weight sharing: `tie` joins two parameters, and `share` two modules. One key owns a tensor, and the rest alias it.

Nodes with one `attribute` are joined as by `share`, and have the same keys, so they need no aliases.
"""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelkiln_service import code
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.graph.weight_index import WeightIndex, weights_within
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog.component import Call
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.plan.model import Expression, Graph, Layer, Placed, Repeat, Step, Tie, join, place
from modelkiln_service.shapes import format_shape
from modelkiln_service.spec.model import Node

_LOCAL = "./"


def with_share_resolved(node: Node, scope: Scope) -> Node:
    if not node.share or not node.share.startswith("$"):
        return node
    name = scope.resolve_fixed(node.share, "share")
    if name is not None and type(name) not in (str, int):
        raise Problem(Code.INVALID_SHARING, f"has share {name!r:.80}, which should be a name, a number or null")
    return node._replace(share=None if name is None else str(name))


def tie_targets(node: Node, scope: Scope) -> dict[str, str]:
    """A node's `tie`, without the parameters whose target evaluates to null."""
    targets = {name: scope.resolve_fixed(target, "tie") for name, target in (node.tie or {}).items()}
    for name, target in targets.items():
        if not isinstance(target, str | None):
            raise Problem(Code.INVALID_SHARING, f"ties {name} to {target!r:.80}, which should be a path or null")
    return {name: target for name, target in targets.items() if target is not None}


def resolve_ties(context: AnalysisContext, step: Step, scope: Scope, weights: WeightIndex) -> tuple[Tie, ...]:
    """A step's ties, as keys within its graph. An override may give each copy of a repeat its own."""
    ties, own_weights = [], WeightIndex([step])
    is_repeat = isinstance(step.operation, Repeat)
    holders: dict[tuple[str, str], list[str]] = {}
    for each in step.contents if is_repeat else [step]:
        for tie in tie_targets(each.node, scope).items():
            holders.setdefault(tie, []).append(join(step.id, each.id) if is_repeat else step.id)
    for (name, target), prefixes in holders.items():
        target_key, target_weight = _find_weight(context, weights, target, besides=step)
        for prefix in prefixes:
            # The one tensor of a Parameter or Buffer has no name, and is called `weight` here.
            own = own_weights.find(prefix) if name == "weight" else None
            key, weight = own or _find_weight(context, own_weights, join(prefix, name))
            if key == target_key and not is_repeat:
                raise Problem(Code.INVALID_SHARING, f"ties {name} to itself")
            if _describe(weight) != _describe(target_weight):
                expected, actual = _describe(target_weight), _describe(weight)
                message = f"ties {name}, a {actual}, to {target}, a {expected}"
                hint = ""
                if weight.shape == target_weight.shape[::-1] != target_weight.shape:
                    hint = "for the transpose, tie a Parameter node to it, and multiply in a formula"
                raise Problem(Code.INVALID_SHARING, message, hint, expected=expected, actual=actual)
            ties.append(Tie(key, target_key, weight))
    return tuple(ties)


def _describe(weight: Weight) -> str:
    kind = "parameter" if weight.trainable else "buffer" if weight.persistent else "non-persistent buffer"
    return f"{weight.dtype or ''}{format_shape(weight.shape)} {kind}"


def _find_weight(
    context: AnalysisContext, weights: WeightIndex, path: str, besides: Step | None = None
) -> tuple[str, Weight]:
    if found := weights.find(path):
        return found
    others = (known for step, known in weights.listed if step is not besides)
    hint = suggest(path, others) if context.can_search(len(weights.listed)) else ""
    hint = hint or "a path starts at the enclosing block; tie across blocks on the node that holds both"
    raise Problem(Code.INVALID_SHARING, f"has a tie with {path}, which is no parameter here", hint)


def _holders(step: Step, key: str = "") -> list[Placed]:
    """The layers within a step that have weights."""
    return [each for each in place(step, "", key) if isinstance(each.operation, Layer) and each.operation.weights]


def _code(step: Step) -> object:
    """How a block's `forward` runs the step. That may follow its inputs' types, as the pieces of a Split do."""
    operation = step.operation
    if isinstance(operation, Expression):
        return ast.dump(operation.formula.code), tuple(operation.outputs)
    if not isinstance(operation, Layer):
        return None
    arguments = {port: code.literal(port) for port in operation.inputs}
    call = operation.component.call(Call(code.name("layer"), arguments, operation.inputs, operation.wanted))
    return ast.dump(call), operation.component.layout(operation.outputs)


@dataclass
class Sharing:
    """All the sharing in a model, by key."""

    shared: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    later_calls: dict[str, str] = field(default_factory=dict)
    saved_parameters: int = 0
    saved_bytes: int = 0


def resolve_sharing(context: AnalysisContext, root: Graph) -> Sharing:
    resolver = _SharingResolver(context)
    resolver.visit(root.steps, "", "")
    return resolver.finish()


class _SharingResolver:
    def __init__(self, context: AnalysisContext) -> None:
        self.context = context
        self.sharing = Sharing()
        self.owners: dict[tuple[str, str], tuple[str, str, Step]] = {}
        self.ties: list[tuple[Tie, str, Node]] = []
        """Each with the path of its node."""
        self.signatures: dict[int, int] = {}
        self.distinct: dict[str, int] = {}

    def visit(self, steps: Sequence[Step], path: str, key: str, block_key: str | None = None) -> None:
        block_key = key if block_key is None else block_key
        owners: dict[str, Step] = {}
        for step in steps:
            if step.operation is None:
                continue
            for alias, target, weight in step.ties:
                self.ties.append((Tie(join(key, alias), join(key, target), weight), join(path, step.id), step.node))
            if (owner := owners.setdefault(step.attribute, step)) is not step:
                self._call_again(step, owner, path, key)
                continue
            is_repeat = isinstance(step.operation, Repeat)
            if step.node.share and not is_repeat and self._share(step, step.node.share, path, key, block_key):
                continue
            if step.operation.totals.has_sharing:
                self.visit(step.contents, join(path, step.id), join(key, step.attribute), key if is_repeat else None)

    def _share(self, step: Step, name: str, path: str, key: str, block_key: str) -> bool:
        """Whether another step already owns this module."""
        identity = (block_key if name.startswith(_LOCAL) else "", name)
        owner_path, owner_key, owner = self.owners.setdefault(identity, (join(path, step.id), key, step))
        if (owner_key, owner.attribute) == (key, step.attribute):
            return False
        ours, theirs = _holders(step, key), _holders(owner, owner_key)
        if self._signature(step) == self._signature(owner):
            pairs = {join(key, step.attribute): join(owner_key, owner.attribute)} if ours else {}
        elif self._differ_only_in_code(step, owner):
            pairs = {mine.key: other.key for mine, other in zip(ours, theirs, strict=True)}
        else:
            self._report_mismatch(step, "share", path, f"shares {name} with {owner_path}")
            return True
        self.sharing.shared |= pairs
        both = zip(weights_within(step, key), weights_within(owner, owner_key), strict=True)
        for (_, alias, weight), (_, target, _) in both:
            self._join(join(alias, weight.name), join(target, weight.name), weight)
        self._warn_of_init(step, owner, path, name, owner_path)
        return True

    def _call_again(self, step: Step, owner: Step, path: str, key: str) -> None:
        """For a step that has the attribute of an earlier one."""
        assert step.operation
        name, owner_path = f"the attribute {step.attribute.replace('.', '/')}", join(path, owner.id)
        if not self._is_one_module(step, owner):
            self._report_mismatch(step, "attribute", path, f"shares {name} with {owner_path}")
        elif step.node.share not in (None, owner.node.share):
            message, origin = f"has a share, and shares {name} with {owner_path}", step.node.origin.at("share")
            hint = f"give {owner_path} the share"
            self.context.report_at(origin, join(path, step.id), Code.INVALID_SHARING, message, hint)
        else:
            layers = (each for each in place(step, path, key) if isinstance(each.operation, Layer))
            self.sharing.later_calls |= {each.path: each.key for each in layers}
            self.sharing.saved_parameters += step.operation.totals.parameters
            self.sharing.saved_bytes += step.operation.totals.weight_bytes
            self._warn_of_init(step, owner, path, name, owner_path)

    def _is_one_module(self, step: Step, other: Step) -> bool:
        """Uses of one block are, if they have the same modules. Each that needs other code gets a method."""
        first, second = step.operation, other.operation
        if isinstance(first, Repeat) and isinstance(second, Repeat):
            return len(first.copies) == len(second.copies) and all(
                map(self._is_one_module, first.copies, second.copies)
            )
        if self._signature(step) == self._signature(other):
            return True
        if not (isinstance(first, Graph) and isinstance(second, Graph) and first.name == second.name):
            return False
        ours, theirs = (
            {each.attribute: each for each in graph.steps if self._is_module(each)} for graph in (first, second)
        )
        return ours.keys() == theirs.keys() and all(self._is_one_module(ours[name], theirs[name]) for name in ours)

    def _is_module(self, step: Step) -> bool:
        if isinstance(step.operation, Layer):
            return bool(step.operation.component.constructor(self.context.dtype))
        return isinstance(step.operation, Graph) or any(map(self._is_module, step.contents))

    def _report_mismatch(self, step: Step, key: str, path: str, sharing: str) -> None:
        message = f"{sharing}, and they differ in type or params"
        hint = "sizes that follow from the input must be equal too"
        self.context.report_at(step.node.origin.at(key), join(path, step.id), Code.INVALID_SHARING, message, hint)

    def _warn_of_init(self, step: Step, owner: Step, path: str, name: str, owner_path: str) -> None:
        both = zip(weights_within(step), weights_within(owner), strict=True) if step.node.init else ()
        if any(weight.initialiser != kept.initialiser for (_, _, weight), (_, _, kept) in both):
            path, origin = join(path, step.id), step.node.origin.at("init")
            message = f"has an init, and shares {name} with {owner_path}, whose first values it takes"
            self.context.report_at(origin, path, Code.SUSPICIOUS_PARAM, message, f"give {owner_path} the init")

    def _differ_only_in_code(self, step: Step, other: Step) -> bool:
        """Whether they are two classes around the same layers: uses of one block with other sizes or formulas."""
        first, second = step.operation, other.operation
        if not (isinstance(first, Graph) and isinstance(second, Graph) and first.name == second.name):
            return False
        # A layer without weights may follow a size, but not a param: that would be a different module.
        weightless = first.params != second.params
        return self._layers(step, weightless) == self._layers(other, weightless)

    def _layers(self, step: Step, weightless: bool) -> list[tuple[str, int]]:
        inner = (placed for each in step.contents for placed in (place(each) if weightless else _holders(each)))
        return [(each.key, self._signature(each.step)) for each in inner if isinstance(each.operation, Layer)]

    def _signature(self, step: Step) -> int:
        """An interned id of a step's module: equal for steps that can share one."""
        operation = step.operation
        if id(operation) not in self.signatures:
            described: object = [
                (inner.attribute, inner.inputs, self._signature(inner), _code(inner)) for inner in step.contents
            ]
            if isinstance(operation, Layer):
                # Params that go into each call, such as `is_causal`, are no part of the module.
                made = operation.component.constructor(self.context.dtype)
                described = operation.component.type_name(), ast.dump(made) if made else operation.component.params()
            elif isinstance(operation, Expression):
                described = operation.formula.text
            elif isinstance(operation, Graph):
                described = described, operation.results, [(n, t.optional) for n, t in operation.inputs.items()]
            self.signatures[id(operation)] = self.distinct.setdefault(repr(described), len(self.distinct))
        return self.signatures[id(operation)]

    def _owner(self, key: str) -> str:
        passed = []
        while key in self.sharing.aliases:
            passed.append(key)
            key = self.sharing.aliases[key]
        self.sharing.aliases.update(dict.fromkeys(passed, key))
        return key

    def _join(self, alias: str, target: str, weight: Weight) -> None:
        alias, target = self._owner(alias), self._owner(target)
        if alias != target:
            self.sharing.aliases[alias] = target
            self.sharing.saved_parameters += math.prod(weight.shape) * weight.trainable
            self.sharing.saved_bytes += math.prod(weight.shape) * (weight.dtype or self.context.dtype).size_bytes

    def _report_cycles(self) -> None:
        """A cycle of ties leaves no key to own the tensor."""
        unvisited = {tie.alias: (tie.target, path, node) for tie, path, node in self.ties if tie.alias != tie.target}
        for start in list(unvisited):
            trail, key = {}, start
            while key in unvisited:
                trail[key] = unvisited.pop(key)
                key = trail[key][0]
            if key in trail:
                _, path, node = trail[key]
                circle = [*list(trail)[list(trail).index(key) :][:12], key]
                message = f"is on a circle of ties: {' -> '.join(circle)}"
                hint = "remove one of them: the target of a tie owns the tensor"
                self.context.report_at(node.origin.at("tie"), path, Code.INVALID_SHARING, message, hint)

    def finish(self) -> Sharing:
        # Ties come last, so that no owner is left inside a module that another replaces.
        for tie, _, _ in self.ties:
            self._join(*tie)
        self._report_cycles()
        self.sharing.aliases = {key: self._owner(key) for key in list(self.sharing.aliases)}
        return self.sharing
