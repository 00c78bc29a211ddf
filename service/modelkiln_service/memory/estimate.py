"""The estimate: runs the model on fake tensors, and writes what one rank needs as the protocol's message."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

from modelkiln.torch_compat import fake_tensor_failures
from modelkiln.v1 import estimate_pb2 as pb
from modelkiln_service.backends.failures import blame, causes, root_cause
from modelkiln_service.diagnostics import NOWHERE, Code, Diagnostic, DiagnosticError
from modelkiln_service.memory.batch_search import largest_batch
from modelkiln_service.memory.fake_model import DEVICE, FakeModel, fake_model, has_lstm
from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.memory.optimizers import optimizer_step
from modelkiln_service.memory.runs import Runner
from modelkiln_service.memory.schedules import MemoryUse, Stage, stages
from modelkiln_service.memory.spans import Run
from modelkiln_service.plan.model import Plan
from modelkiln_service.plan.outline import outline
from modelkiln_service.shapes import symbol
from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.domains import Domain


def estimate(plan: Plan, job: TrainingJob, *, every_node: bool) -> pb.MemoryEstimate:
    """`plan.sizes` must fix each symbol of the job's inputs. Raises DiagnosticError."""
    with fake_model(plan, job) as model:
        try:
            return _Estimator(plan, model).estimate(every_node)
        except (DiagnosticError, MemoryError):
            raise
        except Exception as error:
            raise DiagnosticError(_failure(error, model, plan)) from error


class _BatchRefused(Exception):
    """By a constraint that the symbol's domain cannot express, such as a large modulus."""


class _Estimator:
    def __init__(self, plan: Plan, model: FakeModel) -> None:
        self._plan, self._model, self._job = plan, model, model.job
        self._runner = Runner(plan, model)
        simplified = {name: plan.sizes.simplify(symbol(name)) for name in plan.constraints.domains}
        self._sizes = {name: size for name, size in simplified.items() if isinstance(size, int)}
        first = next((each.shape for each in self._job.inputs(plan).values()), ())
        self._symbol = str(first[0]) if first and str(first[0]) in self._sizes else ""
        self._step = partial(optimizer_step, self._job.optimizer)
        self._is_searchable = True

    def estimate(self, every_node: bool) -> pb.MemoryEstimate:
        trained = cache(partial(self._stages, self._runner.train))
        batch = self._sizes.get(self._symbol, 0)
        return pb.MemoryEstimate(
            training=self._use(lambda size: [stage.training(self._step) for stage in trained(size)]),
            inference=self._use(lambda size: [stage.inference() for stage in self._stages(self._runner.infer, size)]),
            blocks=self._blocks(trained(batch), every_node),
            device=DEVICE,
            batch_symbol=self._symbol,
            assumptions=self._assumptions(trained(batch)[0].run),
        )

    def _stages(self, run_at: Callable[[Mapping[str, int]], Run], batch: int) -> list[Stage]:
        run = run_at(self._sizes_at(batch))
        if self._job.pp > (layers := max(len(run.segments) - 2, 0)) and self._job.pp > 1:
            message = (
                f"a pipeline of {self._job.pp} stages needs as many copies of a repeat, and the model has {layers}"
            )
            raise DiagnosticError(Diagnostic(Code.NOT_ESTIMABLE, message))
        return stages(run, self._model.weights, self._job)

    def _use(self, uses_at: Callable[[int], list[MemoryUse]]) -> pb.MemoryUse:
        worst = cache(lambda batch: max(uses_at(batch), key=lambda use: use.peak_bytes))
        batch, memory_bytes = self._sizes.get(self._symbol, 0), self._job.memory_bytes
        if worst(batch).peak_bytes >> 63:
            raise OverflowError
        use = pb.MemoryUse(**worst(batch)._asdict())
        if memory_bytes:
            use.fits = use.peak_bytes <= memory_bytes
            if self._symbol:
                try:
                    use.largest_batch = self._largest_batch(lambda n: worst(n).peak_bytes, batch)
                except _BatchRefused:
                    self._is_searchable = False
        return use

    def _largest_batch(self, peak_at: Callable[[int], int], start: int) -> int:
        only = self._at_other_sizes.simplify(symbol(self._symbol))
        allowed = Domain(only, only) if isinstance(only, int) else self._at_other_sizes.domains[self._symbol]
        try:
            return largest_batch(peak_at, allowed, start, self._job.memory_bytes)
        except ValueError:  # BatchNorm cannot train on a batch of one.
            allowed = replace(allowed, low=next(allowed.upward_from(2), allowed.low))
            return largest_batch(peak_at, allowed, start, self._job.memory_bytes)

    def _sizes_at(self, batch: int) -> dict[str, int]:
        if batch == self._sizes.get(self._symbol, batch):
            return self._sizes
        constraints = self._at_other_sizes.copy()
        if not constraints.fix(self._symbol, batch):
            raise _BatchRefused
        sizes = {name: constraints.simplify(symbol(name)) for name in self._sizes}
        return self._sizes | {name: size for name, size in sizes.items() if isinstance(size, int)}

    @cached_property
    def _at_other_sizes(self) -> Constraints:
        """Leaves free the batch, and the sizes that follow from it, as N does where N == B * T."""
        constraints, with_batch = self._plan.constraints.copy(), self._plan.constraints.copy()
        with_batch.fix(self._symbol, self._sizes[self._symbol])
        for name, size in self._sizes.items():
            if not isinstance(with_batch.simplify(symbol(name)), int):
                constraints.fix(name, size)
                with_batch.fix(name, size)
        return constraints

    def _blocks(self, trained: list[Stage], every_node: bool) -> Iterator[pb.BlockMemory]:
        run, ranks = trained[0].run, self._job.dp
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for key, weight in self._model.weights.items():
            own = totals[self._model.locator.path_of(key)]
            own["parameter_bytes"] += weight.shard_bytes(ranks)
            if key in run.trained:
                own["gradient_bytes"] += weight.shard_bytes(ranks)
                own["optimizer_bytes"] += self._step([weight.shard(ranks)]).change
        for segment in run.segments:
            for path, size in segment.saved.items():
                totals[path]["activation_bytes"] += size
        rows = list(outline(self._plan))
        repeats = {row.path for row in rows if row.kind == "repeat"}
        unfolded = {"", *repeats}
        for row in reversed(rows):
            totals[row.parent].update(totals[row.path])
            unfolded.update([row.parent] if row.path in unfolded and row.parent not in repeats else [])
        for row in rows:
            if every_node or (row.parent in unfolded and (row.kind != "formula" or totals[row.path].total())):
                yield pb.BlockMemory(path=row.path, parent=row.parent, type=row.type, **totals[row.path])

    def _assumptions(self, run: Run) -> list[str]:
        job, plan = self._job, self._plan
        absent = ", ".join(name for name in plan.inputs if name not in job.inputs(plan))
        policy = f"FSDP2 gathers parameters in {job.mixed_precision}, and reduces gradients in {plan.dtype}."
        sentences = {
            "No loss is counted: cross-entropy holds about two more copies of the logits, in float32.": (
                job.loss == "none" and "logits" in plan.outputs
            ),
            f"These optional inputs are not given: {absent}.": absent,
            "FSDP2 wraps each copy of the outermost repeats, and the model.": job.dp > 1,
            policy
            if job.dp > 1
            else f"The forward pass runs under autocast to {job.mixed_precision}.": job.mixed_precision,
            f"The pipeline runs {job.microbatches} microbatches by 1F1B, with the layers dealt out evenly.": job.pp > 1,
            "Tokens are spread evenly over the ranks' experts. A rank that gets more needs more.": (
                job.tp > 1 and plan.root.totals.has_experts
            ),
            "An LSTM runs as torch's own loop. The kernels of oneDNN and cuDNN save up to several times as much.": (
                has_lstm(self._model.module)
            ),
            "No largest batch is given, since the model's constraints cannot be searched.": not self._is_searchable,
            **dict.fromkeys(sorted(run.caveats), True),
            "The kernels are the CPU's. The allocator's slack and kernels' workspaces are not counted.": True,
        }
        return [sentence for sentence, holds in sentences.items() if holds]


def _failure(error: Exception, model: FakeModel, plan: Plan) -> Diagnostic:
    if "overflow" in repr(error).lower():  # torch counts bytes in 63 bits, and has no class for this error.
        return Diagnostic(Code.NOT_ESTIMABLE, "at these sizes the model needs more than 8 EiB")
    node = blame(error, model.module, plan)
    subject, origin = (f"node {node.path}", node.step.node.origin) if node else ("the model", NOWHERE)
    reason = "fails on fake tensors"
    if any(isinstance(cause, fake_tensor_failures()) for cause in causes(error)):
        reason = "reads the values of a tensor, which an estimate does not have"
    message = f"{subject} {reason}: {root_cause(error)}"
    return Diagnostic.at(origin, Code.NOT_ESTIMABLE, message, node=node.path if node else "")
