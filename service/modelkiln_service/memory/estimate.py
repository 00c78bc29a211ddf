"""The estimate: runs the model on fake tensors, and writes what one rank needs as the protocol's message."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

from modelkiln.torch_compat import fake_tensor_failures
from modelkiln.v1 import estimate_pb2 as pb
from modelkiln_service.backends.failures import blame, causes, root_cause
from modelkiln_service.diagnostics import NOWHERE, Code, Diagnostic, DiagnosticError
from modelkiln_service.memory.assumptions import assumptions
from modelkiln_service.memory.batch_search import Batches
from modelkiln_service.memory.blocks import by_block
from modelkiln_service.memory.fake_model import DEVICE, FakeModel, fake_model
from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.memory.optimizers import optimizer_step
from modelkiln_service.memory.runs import Runner
from modelkiln_service.memory.schedules import MemoryUse, Stage, stages
from modelkiln_service.memory.spans import Run
from modelkiln_service.plan.model import Plan


def estimate(plan: Plan, job: TrainingJob, *, every_node: bool) -> pb.MemoryEstimate:
    """`plan.sizes` must fix each symbol of the job's inputs. Raises DiagnosticError."""
    with fake_model(plan, job) as model:
        try:
            return _Estimator(plan, model).estimate(every_node)
        except (DiagnosticError, MemoryError):
            raise
        except Exception as error:
            raise DiagnosticError(_failure(error, model, plan)) from error


class _Estimator:
    def __init__(self, plan: Plan, model: FakeModel) -> None:
        self._plan, self._model, self._job = plan, model, model.job
        self._runner = Runner(plan, model)
        self._batches = Batches(plan, self._job)
        self._step = partial(optimizer_step, self._job.optimizer)

    def estimate(self, every_node: bool) -> pb.MemoryEstimate:
        trained = cache(partial(self._stages, self._runner.train))
        run = trained(self._batches.given)[0].run
        return pb.MemoryEstimate(
            training=self._use(lambda size: [stage.training(self._step) for stage in trained(size)]),
            inference=self._use(lambda size: [stage.inference() for stage in self._stages(self._runner.infer, size)]),
            blocks=by_block(self._plan, self._model, run, every_node=every_node),
            device=DEVICE,
            batch_symbol=self._batches.symbol,
            assumptions=assumptions(self._plan, self._model, run, is_searchable=self._batches.is_searchable),
        )

    def _stages(self, run_at: Callable[[Mapping[str, int]], Run], batch: int) -> list[Stage]:
        run = run_at(self._batches.sizes_at(batch))
        if self._job.pp > (layers := max(len(run.segments) - 2, 0)) and self._job.pp > 1:
            message = (
                f"a pipeline of {self._job.pp} stages needs as many copies of a repeat, and the model has {layers}"
            )
            raise DiagnosticError(Diagnostic(Code.NOT_ESTIMABLE, message))
        return stages(run, self._model.weights, self._job)

    def _use(self, uses_at: Callable[[int], list[MemoryUse]]) -> pb.MemoryUse:
        worst = cache(lambda batch: max(uses_at(batch), key=lambda use: use.peak_bytes))
        batch, memory_bytes = self._batches.given, self._job.memory_bytes
        if worst(batch).peak_bytes >> 63:
            raise OverflowError
        use = pb.MemoryUse(**worst(batch)._asdict())
        if memory_bytes:
            use.fits = use.peak_bytes <= memory_bytes
            if (largest := self._batches.largest(lambda n: worst(n).peak_bytes, memory_bytes)) is not None:
                use.largest_batch = largest
        return use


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
