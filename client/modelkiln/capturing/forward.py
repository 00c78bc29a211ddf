"""Traces a module's forward: finds sizes that it runs at, and merges its runs in both modes and in two dtypes."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from modelkiln.capturing.equivalence import agree
from modelkiln.capturing.merging import merge_dtypes, merge_modes
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.runs import Conditions, Run, run_forward
from modelkiln.capturing.shims import Shims
from modelkiln.capturing.signature import Signature
from modelkiln.capturing.size_branches import generalised, pins
from modelkiln.capturing.steps import ASSUME, Obstacle, Place, Value, all_steps
from modelkiln.capturing.user_code import is_users
from modelkiln.requests import dtype_name

_MOST_REPAIRS = 4
_MOST_CHECKS = 16

Runner = Callable[[Conditions], Run]


def trace_forward(tree: ModuleTree, signature: Signature, given: Mapping[str, int]) -> tuple[Run, Mapping[str, int]]:
    """The merged run, and its sizes. If forward raises, that is the run's last obstacle."""
    with Shims() as shims:
        for forward in (
            inspect.unwrap(module.forward) for module in tree.paths if not isinstance(module, torch.jit.ScriptModule)
        ):
            if hasattr(forward, "__globals__") and not forward.__module__.startswith("torch."):
                shims.install_type(forward.__code__, forward.__globals__)
        run_at = partial(run_forward, tree, signature, shims=shims)
        conditions, evaluation = _first_run(run_at, signature, given, tree)
        conditions, evaluation = _without_checks(run_at, conditions, evaluation)
        if evaluation.error:
            return _failed(evaluation, conditions), conditions.sizes
        conditions, evaluation = _true_to_eager(run_at, conditions, evaluation)
        in_training = replace(conditions, training=True)
        conditions, training = _without_checks(run_at, in_training, run_at(in_training))
        if not training.error and not training.obstacles and not evaluation.obstacles:
            conditions, training, evaluation = generalised(run_at, conditions, training, evaluation, signature.batch)
        training.obstacles += evaluation.obstacles
        training.caveats += evaluation.caveats
        if training.error:
            return _failed(training, conditions), conditions.sizes
        other_dtype = torch.bfloat16 if tree.dtype == torch.float32 else torch.float32
        other = run_at(replace(conditions, dtype=other_dtype))
        if not other.error and (place := merge_dtypes(training.call, other.call, tree.dtype, other_dtype)):
            theirs, ours = dtype_name(other_dtype), dtype_name(tree.dtype)
            message = f"computes otherwise in {theirs}, and the spec does in every dtype what it does in {ours}"
            training.caveats.append(Obstacle(place, message))
    if only := training.call.returns.keys() ^ evaluation.call.returns.keys():
        message = f"returns {', '.join(sorted(only))} in one mode only, and the spec returns all its outputs in both"
        training.caveats.append(Obstacle(training.call.place, message))
    merge_modes(training.call, evaluation.call)
    return training, conditions.sizes


def _first_run(
    run_at: Runner, signature: Signature, given: Mapping[str, int], tree: ModuleTree
) -> tuple[Conditions, Run]:
    """The first that raises nothing, or else the one that came furthest."""
    tried: list[tuple[Conditions, Run]] = []
    for guess in signature.guesses(given, _image_side(tree)):
        sizes: dict[str, int] | None = guess
        for _ in range(_MOST_REPAIRS):
            if sizes is None or any(sizes == conditions.sizes for conditions, _ in tried):
                break
            conditions = Conditions(sizes, tree.dtype, training=False)
            tried.append((conditions, run := run_at(conditions)))
            if not run.error or _failed_check(run):
                return conditions, run
            sizes = _repaired(run, signature, sizes, given)
    conditions, run = max(tried, key=lambda pair: sum(1 for _ in all_steps(pair[1].call)))
    # A module's path for export may be broken, or need an input that its ordinary path makes for itself.
    ordinary = run_at(eager := replace(conditions, as_export=False))
    return (conditions, run) if ordinary.error and not _failed_check(ordinary) else (eager, ordinary)


def _true_to_eager(run_at: Runner, conditions: Conditions, run: Run) -> tuple[Conditions, Run]:
    """A module's path for export may compute something else than its ordinary one, which is then the one to trace."""
    if not conditions.as_export:
        return conditions, run
    ordinary = run_at(eager := replace(conditions, as_export=False))
    is_traceable = not (ordinary.error or ordinary.obstacles or ordinary.branches.keys() - run.branches.keys())
    if not is_traceable or agree(run.call, ordinary.call):
        return conditions, run
    if pins(ordinary) <= pins(run) and not any(step.obstacle for step in all_steps(ordinary.call)):
        return _without_checks(run_at, eager, ordinary)
    run.caveats.append(Obstacle(run.call.place, "runs other code when it is exported, and the spec follows that"))
    return conditions, run


def _image_side(tree: ModuleTree) -> int | None:
    """A module may take other branches at a small size than at its own, as where windows shrink to fit the image."""
    owners = (owner for module in tree.paths for owner in (vars(module).get("config"), module) if owner is not None)
    stated = (getattr(owner, name, None) for owner in owners for name in ("image_size", "img_size"))
    sides = (each[0] if isinstance(each, list | tuple) and each else each for each in stated)
    return next((side for side in sides if type(side) is int and side > 0), None)


def _repaired(run: Run, signature: Signature, sizes: dict[str, int], given: Mapping[str, int]) -> dict[str, int] | None:
    """Where forward raised after it found `height != 224`, the sizes with that one as it wanted."""
    last = next((step for step in reversed(list(all_steps(run.call))) if step.name == ASSUME), None)
    if last is None or last.args[1] != "!=":
        return None
    size, wanted = sorted(last.args[::2], key=lambda side: not isinstance(side, Value))
    if not size.step or size.step.name != "size" or type(wanted) is not int or wanted < 1:
        return None
    # By its value, since the tensor may be a cast or a copy of the input.
    names = [name for name in signature.symbols if sizes[name] == size.number and name not in given]
    return sizes | {names[0]: wanted} if names else None


def _without_checks(run_at: Runner, conditions: Conditions, run: Run) -> tuple[Conditions, Run]:
    """A condition on data that raises on one side is a check, which the spec goes without. Others are obstacles."""
    is_check: dict[Place, bool] = {}
    while (place := next((each for each in run.branches if each not in is_check), None)) and len(
        is_check
    ) < _MOST_CHECKS:
        flipped = replace(conditions, answers={**conditions.answers, place: not conditions.answers.get(place)})
        other = run_at(flipped)
        is_check[place] = (_failed_check(run) == place) != (_failed_check(other) == place)
        if _failed_check(run) == place:
            conditions, run = flipped, other
    for place, step in run.branches.items():
        assert step.obstacle
        if is_check.get(place):
            run.caveats.append(step.obstacle._replace(message="checks a tensor's values, and the spec does not"))
        else:
            run.obstacles.append(step.obstacle)
    return conditions, run


def _failed_check(run: Run) -> Place | None:
    """The condition on data that the run raised right after, in the same function."""
    last = (
        next((step for step in reversed(list(all_steps(run.call))) if step.name == "bool"), None) if run.error else None
    )
    if not run.error or last is None or (isinstance(run.error, RuntimeError) and not _is_raised_by_user(run.error)):
        return None
    raised = place_of_error(run.error)
    return last.place if raised.file == last.place.file and -3 <= raised.line - last.place.line <= 6 else None


def _is_raised_by_user(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return is_users(frame)


def place_of_error(error: Exception) -> Place:
    places = [
        Place(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame)
    ]
    return places[-1] if places else Place()


def summary_of_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _failed(run: Run, conditions: Conditions) -> Run:
    assert run.error
    run.obstacles += [step.obstacle for step in all_steps(run.call) if step.obstacle and step.name != "bool"]
    if not run.obstacles:  # Otherwise it may have raised only because a value was guessed.
        sizes = ", ".join(f"{name}={size}" for name, size in conditions.sizes.items())
        mode = " in training" if conditions.training else ""
        reason = summary_of_error(run.error)
        run.obstacles.append(Obstacle(place_of_error(run.error), f"raises{mode}{sizes and f' at {sizes}'}: {reason}"))
    return run
