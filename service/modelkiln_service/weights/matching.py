"""Matching of a checkpoint's keys to the model's tensors, through the key rules. It reads only headers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from modelkiln.weights.expressions import Expression, leaves
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Layer, Plan, Tensor, join
from modelkiln_service.shapes import DType
from modelkiln_service.weights.checkpoint import Checkpoint
from modelkiln_service.weights.held import Held, names_of, read_held
from modelkiln_service.weights.key_rules import apply_key_rules
from modelkiln_service.weights.mismatches import Mismatches

# A batch norm's count of steps. Torch loads a file without it too, and `.half()` on each tensor makes a float of it.
_STEP_COUNT = "num_batches_tracked"


@dataclass(frozen=True, slots=True)
class CheckpointMatch:
    found: Mapping[str, Mapping[str, Expression]]
    """By the model's tensor, what the files have for it, by key. A tied tensor may have been saved more than once."""
    warnings: tuple[Diagnostic, ...]


def match(plan: Plan, checkpoint: Checkpoint) -> CheckpointMatch:
    """Raises `DiagnosticError` with every mismatch, unless the load may be partial."""
    held, places = read_held(checkpoint), _tensors_by_key(plan)
    found: dict[str, dict[str, Expression]] = {}
    misfits: dict[str, dict[str, Expression]] = {}
    placed, unplaced = [], {}
    for key, tensor, expression in _candidates(plan, checkpoint, held, places):
        if tensor is None or expression is None:
            unplaced[key] = expression
            continue
        placed.append(expression)
        if not tensor.weight.persistent:
            continue
        if not _fits(expression, tensor):
            misfits.setdefault(tensor.name, {})[key] = expression
        elif (fitted := expression._replace(shape=tensor.weight.shape)) not in found.get(tensor.name, {}).values():
            found.setdefault(tensor.name, {})[key] = fitted
    extra = _extra(unplaced, placed, held) if unplaced else {}
    # Where another copy of a tied tensor is loaded, a partial load leaves nothing untrained.
    for name in [name for name in misfits if checkpoint.partial and name in found]:
        extra |= {key: expression.shape for key, expression in misfits.pop(name).items()}
    accounted_for = found.keys() | misfits.keys()
    mismatches = Mismatches(
        [(tensor, next(iter(misfits[tensor.name].values()))) for tensor in plan.tensors if tensor.name in misfits],
        [tensor for tensor in plan.tensors if tensor.name not in accounted_for and not _is_step_count(tensor)],
        extra,
        held,
    )
    # A checkpoint of which nothing fits is a mistake, however partial the load may be.
    if not (checkpoint.partial and found):
        mismatches.refuse()
    return CheckpointMatch(found, (*held.warnings, *mismatches.warnings()))


def _candidates(
    plan: Plan, checkpoint: Checkpoint, held: Held, places: Mapping[str, Tensor]
) -> Iterable[tuple[str, Tensor | None, Expression | None]]:
    """Each result of the rules: its key, in the files if it is unchanged; its place, if any; and its expression, if
    it could be made.
    """
    rules = (*checkpoint.rules, *plan.key_rules)
    keys: dict[str, list[str]] = {}
    for key, name in names_of(held.tensors, checkpoint, places, rules).items():
        # Other code may have stored a non-persistent buffer. Here the spec decides its values.
        if name not in places or places[name].weight.persistent:
            keys.setdefault(name, []).append(key)
    table = {name: held.tensors[first] for name, (first, *_) in keys.items()}
    applied = apply_key_rules(rules, table, places)
    # By identity, since empty tensors are equal. An alias is the same object, and so is not told from its tensor.
    file_keys = {id(held.tensors[key]): key for key in held.tensors if key not in held.aliases}
    for name, expression in applied.tensors.items():
        is_unchanged = table.get(name) is expression
        yield keys[name][0] if is_unchanged else file_keys.get(id(expression), name), places.get(name), expression
    for name in applied.unusable:
        yield (keys[name][0], None, table[name]) if name in table else (name, None, None)
    # Keys that renames gave one name are copies, unless a rule has changed the first of them.
    for name, (first, *others) in keys.items():
        for key in others:
            expression = held.tensors[key]
            is_copy = applied.tensors.get(name) is held.tensors[first] and expression.dtype in tuple(DType)
            yield key, places.get(name) if is_copy else None, expression


def _extra(
    unplaced: Mapping[str, Expression | None], placed: Iterable[Expression], held: Held
) -> dict[str, tuple[int, ...] | None]:
    """The shapes of what has no place. What is made of whole tensors is given by their keys, which --ignore takes."""
    file_keys = {(each.source, each.size): key for key, each in held.tensors.items() if key not in held.aliases}
    used = set(placed)
    extra: dict[str, tuple[int, ...] | None] = {}
    for key, expression in unplaced.items():
        if key in held.aliases or (expression in used and expression and expression.size):
            continue
        parts = [file_keys.get((leaf.source, leaf.size), "") for leaf in leaves(expression)] if expression else []
        if parts and all(parts) and held.tensors.get(key) is not expression:
            extra |= {part: held.tensors[part].shape for part in parts}
        else:
            extra[key] = expression.shape if expression else None
    return extra


def _tensors_by_key(plan: Plan) -> dict[str, Tensor]:
    """Each tensor under every key that names it: its own, its aliases, and those from before an id was renamed."""
    places = {key: tensor for tensor in plan.all_tensors for key in (tensor.name, *tensor.aliases)}
    for placed in plan.walk():
        if isinstance(placed.operation, Layer) and placed.path in plan.renamed:
            for weight in placed.operation.weights:
                old_key = join(placed.path.replace("/", "."), weight.name)
                places.setdefault(old_key, places[join(placed.key, weight.name)])
    return places


def _fits(expression: Expression, tensor: Tensor) -> bool:
    if _is_step_count(tensor):
        return expression.shape in ((), (1,))
    return expression.shape == tensor.weight.shape and DType(expression.dtype).category is tensor.dtype.category


def _is_step_count(tensor: Tensor) -> bool:
    return tensor.weight.name.rpartition(".")[2] == _STEP_COUNT and not tensor.weight.shape
