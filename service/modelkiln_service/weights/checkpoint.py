"""Matching of a checkpoint's keys to the model's tensors, with diagnostics for all that does not fit."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.plan.model import Layer, Plan, Tensor, join
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.weights.header import StoredTensor, read_header

# What mlnode, torch.compile, activation checkpointing and FSDP put into keys, wherever they wrap a module.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_layers|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DATA_PARALLEL = "module."
# A batch norm's count of steps. Torch loads a file without it too, and `.half()` on each tensor makes a float of it.
_STEP_COUNT = "num_batches_tracked"
_COMPARED_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Checkpoint:
    digest: str
    path: Path
    renames: tuple[tuple[str, str], ...] = ()
    """A prefix of keys in the file, and what replaces it. The first that fits wins."""
    partial: bool = False

    def cache_key(self, plan: Plan) -> object:
        """JSON data on which the match depends, besides the Plan's digest."""
        return (self.digest, self.renames, self.partial, dict(plan.renamed))

    def renamed(self, key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in self.renames if key.startswith(old)), key)


@dataclass(frozen=True, slots=True)
class CheckpointMatch:
    found: Mapping[str, Mapping[str, StoredTensor]]
    """By the model's tensor, what the file has for it, by key. A tied tensor may have been saved more than once."""
    warnings: tuple[Diagnostic, ...]


def match(plan: Plan, checkpoint: Checkpoint) -> CheckpointMatch:
    """Reads only the header. Raises `DiagnosticError` with every mismatch, unless the load may be partial."""
    header = read_header(checkpoint.path)
    found: dict[str, dict[str, StoredTensor]] = {}
    misfits: dict[str, Diagnostic] = {}
    extra: dict[str, StoredTensor] = {}
    held = {alias: header.tensors[name] for alias, name in header.aliases.items()} | {**header.tensors}
    destinations = _destinations(held, checkpoint, _tensors_by_key(plan))
    for key, stored in held.items():
        if (tensor := destinations.get(key)) is None:
            extra[key] = stored
        elif not tensor.weight.persistent:
            continue  # Other code may have stored this buffer. Here the spec decides its values.
        elif _fits(stored, tensor):
            found.setdefault(tensor.name, {})[key] = stored
        else:
            misfits[tensor.name] = _misfit(tensor, stored)
    used = {stored for copies in found.values() for stored in copies.values()}
    extra = {key: stored for key, stored in extra.items() if key in header.tensors and stored not in used}
    accounted_for = found.keys() | misfits.keys()
    missing = [tensor for tensor in plan.tensors if tensor.name not in accounted_for and not _is_step_count(tensor)]
    mismatches = list(_mismatches([misfits[t.name] for t in plan.tensors if t.name in misfits], missing, extra))
    # A checkpoint of which nothing fits is a mistake, however partial the load may be.
    if mismatches and not (checkpoint.partial and found):
        raise DiagnosticError(*(error for error, _ in mismatches))
    warnings = tuple(replace(error, code=Code.CHECKPOINT_PARTIAL, hint=outcome) for error, outcome in mismatches)
    return CheckpointMatch(found, warnings)


def check_ties(path: Path, matched: CheckpointMatch) -> None:
    """Keeping one of two different tensors would silently give another model than the one that was trained."""
    conflicts = [
        Diagnostic(
            Code.CHECKPOINT_MISMATCH,
            f"{first} and {other} are one tensor in the model, and differ in the checkpoint",
            hint="remove one of the two from the checkpoint, or the tie or the rename that joins them",
        )
        for copies in matched.found.values()
        for first, *others in [copies]
        for other in others
        if not _same_bytes(path, copies[first], copies[other])
    ]
    if conflicts:
        raise DiagnosticError(*conflicts)


def overflow_warning(names: Sequence[str], dtype: DType) -> Diagnostic:
    message = f"the checkpoint has values too large for {dtype}, which became infinite, in {_listed(names)}"
    return Diagnostic(Code.CHECKPOINT_OVERFLOW, message, hint="compile in the checkpoint's own dtype")


def _same_bytes(path: Path, left: StoredTensor, right: StoredTensor) -> bool:
    if left == right or left.dtype is not right.dtype:
        return left == right
    with path.open("rb") as left_file, path.open("rb") as right_file:
        left_file.seek(left.offset_bytes)
        right_file.seek(right.offset_bytes)
        sizes = (min(_COMPARED_BYTES, left.size_bytes - done) for done in range(0, left.size_bytes, _COMPARED_BYTES))
        return all(left_file.read(size) == right_file.read(size) for size in sizes)


def _tensors_by_key(plan: Plan) -> dict[str, Tensor]:
    """Each tensor under every key that names it: its own, its aliases, and those from before an id was renamed."""
    places = {key: tensor for tensor in plan.all_tensors for key in (tensor.name, *tensor.aliases)}
    for placed in plan.walk():
        if isinstance(placed.operation, Layer) and placed.path in plan.renamed:
            for weight in placed.operation.weights:
                old_key = join(placed.path.replace("/", "."), weight.name)
                places.setdefault(old_key, places[join(placed.key, weight.name)])
    return places


def _destinations(keys: Iterable[str], checkpoint: Checkpoint, places: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each key's tensor. A node may be called `module`, so that prefix is dropped only if nothing fits with it."""
    names = {key: checkpoint.renamed(key) for key in keys}

    def without(prefix: str) -> dict[str, Tensor]:
        return {
            key: places[spelling]
            for key, name in names.items()
            for each in (_WRAPPERS.sub("", name).replace("/", "."), name)
            if (spelling := each.removeprefix(prefix)) in places
        }

    destinations = without("")
    # That a key fits once it is renamed says nothing of how the file spells the rest.
    if any(names[key] == key for key in destinations):
        return destinations
    return without(_DATA_PARALLEL) | destinations


def _fits(stored: StoredTensor, tensor: Tensor) -> bool:
    if _is_step_count(tensor):
        return stored.shape in ((), (1,))
    return stored.shape == tensor.weight.shape and stored.dtype.category is tensor.dtype.category


def _is_step_count(tensor: Tensor) -> bool:
    return tensor.weight.name.rpartition(".")[2] == _STEP_COUNT and not tensor.weight.shape


def _misfit(tensor: Tensor, stored: StoredTensor) -> Diagnostic:
    expected, actual = TensorType(tensor.weight.shape, tensor.dtype), TensorType(stored.shape, stored.dtype)
    message = f"{tensor.name} is {expected} in the model, and {actual} in the checkpoint"
    transposed = len(stored.shape) == 2 and stored.shape != tensor.weight.shape == stored.shape[::-1]
    hint = "the checkpoint has it transposed" if transposed else ""
    return Diagnostic(Code.CHECKPOINT_MISMATCH, message, tensor.owner.path, hint=hint)


def _mismatches(
    misfits: Iterable[Diagnostic], missing: Sequence[Tensor], extra: Mapping[str, StoredTensor]
) -> Iterator[tuple[Diagnostic, str]]:
    """Each as an error, and what a partial load does about it."""
    for misfit in misfits:
        yield misfit, "it was seeded"
    if missing:
        message = f"the checkpoint lacks {_listed([tensor.name for tensor in missing])}"
        hint = "a partial load seeds what is lacking"
        yield Diagnostic(Code.CHECKPOINT_MISMATCH, message, hint=hint), "they were seeded"
    if extra:
        message = f"the model has no place for {_listed(list(extra))}"
        hint = _likely_rename(missing, extra) or "a partial load ignores what has no place"
        yield Diagnostic(Code.CHECKPOINT_MISMATCH, message, hint=hint), "they were ignored"


def _listed(names: Sequence[str]) -> str:
    return f"{len(names):,} {'tensor' if len(names) == 1 else 'tensors'}: {', '.join(names)}"


def _likely_rename(missing: Sequence[Tensor], extra: Mapping[str, StoredTensor]) -> str | None:
    """The change of prefix that would give the most extra keys the name of a missing tensor of their shape."""
    by_ending = {
        (ending, tensor.weight.shape): tensor.name for tensor in reversed(missing) for ending in _endings(tensor.name)
    }
    votes: dict[tuple[str, str], list[str]] = {}
    for key, stored in extra.items():
        for ending in _endings(key):
            if name := by_ending.get((ending, stored.shape)):
                votes.setdefault((key.removesuffix(ending), name.removesuffix(ending)), []).append(key)
                break
    if not votes:
        return None
    (old, new), (key, *_) = max(votes.items(), key=lambda vote: len(vote[1]))
    return f"if {key} is {new}{key.removeprefix(old)}, rename the prefix {old!r} to {new!r}"


def _endings(key: str) -> Iterator[str]:
    """From the whole key to its last part."""
    return (key[start:] for start in [0, *(dot.end() for dot in re.finditer(r"\.", key[:1000]))])
