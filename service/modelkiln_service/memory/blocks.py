"""The share of each node in a training run's memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from modelkiln.v1 import estimate_pb2 as pb
from modelkiln_service.memory.fake_model import FakeModel
from modelkiln_service.memory.optimizers import optimizer_step
from modelkiln_service.memory.spans import Run
from modelkiln_service.plan.model import Plan
from modelkiln_service.plan.outline import outline


def by_block(plan: Plan, model: FakeModel, run: Run, *, every_node: bool) -> Iterator[pb.BlockMemory]:
    """Without `every_node`, it unfolds only the blocks around repeats, down to the copies."""
    ranks = model.job.dp
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, weight in model.weights.items():
        own = totals[model.locator.path_of(key)]
        own["parameter_bytes"] += weight.shard_bytes(ranks)
        if key in run.trained:
            own["gradient_bytes"] += weight.shard_bytes(ranks)
            own["optimizer_bytes"] += optimizer_step(model.job.optimizer, [weight.shard(ranks)]).change
    for segment in run.segments:
        for path, size in segment.saved.items():
            totals[path]["activation_bytes"] += size
    rows = list(outline(plan))
    repeats = {row.path for row in rows if row.kind == "repeat"}
    unfolded = {"", *repeats}
    for row in reversed(rows):
        totals[row.parent].update(totals[row.path])
        unfolded.update([row.parent] if row.path in unfolded and row.parent not in repeats else [])
    for row in rows:
        if every_node or (row.parent in unfolded and (row.kind != "formula" or totals[row.path].total())):
            yield pb.BlockMemory(path=row.path, parent=row.parent, type=row.type, **totals[row.path])
