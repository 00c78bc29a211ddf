"""`modelkiln.capture`: a torch module as a document that any server reads as a spec."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from modelkiln.capturing.generated import settle_dropout
from modelkiln.capturing.initialisers import built
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.optional_inputs import trace_with_optional_inputs
from modelkiln.capturing.plugins import Plugins, Selection
from modelkiln.capturing.signature import Signature
from modelkiln.capturing.steps import Obstacle
from modelkiln.capturing.trace_writer import Data, TraceWriter, not_capturable, written_places
from modelkiln.errors import CaptureError
from modelkiln.report_data import Diagnostic
from modelkiln.requests import Document, dtype_name
from modelkiln.syntax import CAPTURE_KEY, CAPTURE_VERSION, CAPTURE_WAYS_OUT


@dataclass(frozen=True, slots=True, repr=False)
class Capture(Document):
    """A captured module. It goes wherever a spec does, and `Client.convert` writes it as YAML."""

    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)
    """Those that it was traced at."""

    def __repr__(self) -> str:
        return f"<Capture of {self.name}>"


def capture(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Mapping[str, Any] | None = None,
    *,
    init: Callable[[nn.Module], object] | None = None,
    sizes: Mapping[str, int] | None = None,
    arguments: Mapping[str, Any] | None = None,
    plugins: Selection = (),
) -> Capture:
    """Records a module, or the one that a function builds, as a spec. It allocates no weights, and changes none.

    `inputs` are as in a spec, by the names of forward's parameters: {"image": {"shape": ["B", 3, "H", "W"]}}. Without
    them, only the tensors and their initialisers are recorded. `arguments` are forward's other ones, which are fixed.
    `init` gives the module its first weights. `sizes` are those to trace at, if it runs at none that is guessed.
    `plugins` are the submodules to leave as they are, by class or by a pattern of paths. Unless a function builds the
    module, map each to the `nn_module(...)` that builds it.
    """
    opaque = Plugins(plugins if inputs is not None else ())
    with opaque.watching_constructors():
        start = built(model, init)
    module = start.module
    tree = ModuleTree(module)
    tree.follow_state_dict()
    tree.find_layers()
    opaque.mark(tree)
    writer = TraceWriter(tree)
    trace: Data = {CAPTURE_KEY: CAPTURE_VERSION, "dtype": dtype_name(tree.dtype)}
    obstacles: list[Obstacle] = []
    is_whole = True
    if inputs is not None:
        signature = Signature.of(module, inputs, arguments or {})
        run, trace["sizes"], signature = trace_with_optional_inputs(tree, signature, sizes or {})
        settle_dropout(run.call)
        obstacles, is_whole = run.obstacles, run.error is None
        obstacles += [each._replace(module=None) for each in start.tracer.gradient_hooks] if start.tracer else []
        if is_whole and not run.call.returns:
            obstacles.append(Obstacle(run.call.place, "returns no tensor"))
        if key := tree.unlike_its_state_dict():
            obstacles.append(Obstacle(run.call.place, f"has a hook on its state dict that drops or computes {key}"))
        trace["inputs"] = {
            name: {"shape": each.shape, "dtype": dtype_name(each.dtype or tree.dtype), "optional": each.optional}
            for name, each in signature.inputs.items()
        }
        trace |= writer.forward(run.call) if is_whole else {}
        noted = _distinct([*run.caveats, *writer.caveats])
        trace["caveats"] = [[writer.place(each.place), _message(each, tree)] for each in noted]
    trace["modules"] = writer.modules()
    trace["tensors"] = writer.tensors(lambda held, is_read: start.init_of(held, is_read or inputs is None))
    caveats = [[writer.place(place), message] for place, message in start.finish(weights_only=inputs is None)]
    trace["caveats"] = [*trace.get("caveats", ()), *caveats]
    trace["places"] = written_places(writer.places)
    captured = Capture(json.dumps(trace, separators=(",", ":")), type(module).__name__, trace.get("sizes", {}))
    if errors := [*(_diagnostic(each, tree) for each in _distinct([*obstacles, *writer.obstacles])), *start.errors]:
        error = CaptureError(f"{captured.name} cannot be captured", errors)
        error.capture = captured if is_whole else None
        raise error
    return captured


def _distinct(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    """The first of each kind at each line, since every copy of a layer has the same."""
    first: dict[object, Obstacle] = {}
    for each in obstacles:
        first.setdefault((each.place, each.message), each)
    return sorted(first.values(), key=lambda each: each.place)


def _message(obstacle: Obstacle, tree: ModuleTree) -> str:
    return f"{tree.describe(obstacle.module)} {obstacle.message}"


def _diagnostic(obstacle: Obstacle, tree: ModuleTree) -> Diagnostic:
    path = tree.paths[obstacle.module][0] if obstacle.module in tree.paths else ""
    has_raised = obstacle.message.startswith("raises")
    hint = "check the inputs' shapes and dtypes, or give sizes that it runs at" if has_raised else CAPTURE_WAYS_OUT
    return not_capturable(obstacle.place, _message(obstacle, tree), hint, path)
