"""One rank's memory over a step: a run's segments, in the order and with the buffers of FSDP2 and of a pipeline.

What a layer allocates comes from torch. The buffers around it are worked out here, and tests hold them to real ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.memory.spans import Run, Segment, Span, in_turn

Shard: TypeAlias = tuple[tuple[int, ...], str]
"""A shape and a dtype."""
OptimizerStep: TypeAlias = Callable[[Sequence[Shard]], Span]

_ROOT = ""


class Weight(NamedTuple):
    """A parameter or buffer, as one rank of tensor parallelism has it."""

    shape: tuple[int, ...]
    dtype: str
    element_bytes: int
    gathered_element_bytes: int
    """Smaller under FSDP2's mixed precision."""
    is_parameter: bool
    layer: str
    """The key of the layer that holds it, or empty."""

    def shard(self, ranks: int) -> Shard:
        """FSDP2 splits a parameter's rows, and pads the last shards to the size of the first."""
        is_split = self.is_parameter and self.shape
        return ((-(-self.shape[0] // ranks), *self.shape[1:]) if is_split else self.shape), self.dtype

    def shard_bytes(self, ranks: int) -> int:
        return math.prod(self.shard(ranks)[0]) * self.element_bytes


class MemoryUse(NamedTuple):
    """The fields of the protocol's message."""

    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    peak_phase: str
    stage: int


@dataclass
class _Group:
    """The parameters that FSDP2 gathers, and whose gradients it reduces, together."""

    gathered_bytes: int = 0
    gradient_bytes: int = 0
    reduced_bytes: int = 0
    """The gradients in the parameters' own dtype."""


def stages(run: Run, weights: Mapping[str, Weight], job: TrainingJob) -> list[Stage]:
    """The layers are dealt out evenly, the first stages taking one more. The ends go with the first and the last."""
    share, rest = divmod(max(len(run.segments) - 2, 0), job.pp)
    starts = [0, *(1 + stage * share + min(stage, rest) for stage in range(1, job.pp)), len(run.segments)]
    unread = set(weights).difference(*(segment.weights for segment in run.segments))
    found = []
    for index in range(job.pp):
        segments, after = run.segments[starts[index] : starts[index + 1]], run.segments[starts[index + 1] :]
        held = set().union(*(segment.weights for segment in segments), () if index else unread)
        own = {key: weight for key, weight in weights.items() if key in held}
        found.append(Stage(job, index, run, segments, own, after[0].input_bytes if after else 0))
    return found


@dataclass
class Stage:
    job: TrainingJob
    index: int
    run: Run
    segments: Sequence[Segment]
    weights: Mapping[str, Weight]
    output_bytes: int
    """What it sends to the next stage."""

    def inference(self) -> MemoryUse:
        received = self.segments[0].input_bytes * self.job.microbatches if self.index else 0
        peak = self._parameter_bytes + received + in_turn(self._forward(reshards=self.job.dp > 1)).rise
        return MemoryUse(self._parameter_bytes, 0, 0, 0, peak, "forward", self.index)

    def training(self, optimizer_step: OptimizerStep) -> MemoryUse:
        job, trained = self.job, [weight for key, weight in self.weights.items() if key in self.run.trained]
        gradient_bytes = sum(weight.shard_bytes(job.dp) for weight in trained)
        step = optimizer_step([weight.shard(job.dp) for weight in trained])
        # In the 1F1B schedule, a stage starts as many microbatches as there are stages from it to the end.
        in_flight = min(job.pp - self.index, job.microbatches)
        reshards = job.dp > 1 and not job.keeps_gradients
        forward = in_turn([*self._forward(reshards=reshards), self.run.loss if self.index == job.pp - 1 else 0])
        backward = in_turn(self._sharded_backward() if reshards else (each.backward for each in self.segments[::-1]))
        before = self._kept_between_microbatches(gradient_bytes) + (in_flight - 1) * forward.change
        rises = {
            "forward": before + forward.rise,
            "backward": before + forward.change + backward.rise,
            "optimizer": gradient_bytes + step.rise - step.change,
        }
        phase = max(rises, key=rises.__getitem__)
        peak = self._parameter_bytes + step.change + self._pipeline_buffers() + rises[phase]
        saved = in_flight * sum(segment.saved.total() for segment in self.segments)
        return MemoryUse(self._parameter_bytes, gradient_bytes, step.change, saved, peak, phase, self.index)

    @cached_property
    def _parameter_bytes(self) -> int:
        return sum(weight.shard_bytes(self.job.dp) for weight in self.weights.values())

    @cached_property
    def _groups(self) -> dict[str, _Group]:
        groups = {key: _Group() for key in (_ROOT, *(segment.layer for segment in self.segments))}
        for key, weight in self.weights.items():
            if weight.is_parameter:
                group = groups.get(weight.layer, groups[_ROOT])
                padded = math.prod(weight.shard(self.job.dp)[0]) * self.job.dp
                group.gathered_bytes += padded * weight.gathered_element_bytes
                if key in self.run.trained:
                    group.gradient_bytes += math.prod(weight.shape) * weight.gathered_element_bytes
                    group.reduced_bytes += padded * weight.element_bytes
        return groups

    def _pipeline_buffers(self) -> int:
        """torch's stages keep a buffer for each microbatch's inputs, and one for its outputs' gradients."""
        return ((self.segments[0].input_bytes if self.index else 0) + self.output_bytes) * self.job.microbatches

    def _kept_between_microbatches(self, gradient_bytes: int) -> int:
        if self.job.dp > 1 and self.job.keeps_gradients:
            # A pipeline turns FSDP2's resharding and reducing off until its last microbatch is done.
            groups = self._groups.values()
            return sum(each.gathered_bytes + each.reduced_bytes for each in groups)
        return gradient_bytes if self.job.microbatches > 1 else 0

    def _forward(self, *, reshards: bool) -> Iterator[Span | int]:
        """FSDP2 gathers into a buffer, which it keeps until the next is full, and copies the parameters out of it."""
        buffer = self._groups[_ROOT].gathered_bytes if reshards else 0
        yield 2 * buffer
        for segment in self.segments:
            if reshards and segment.layer:
                size = self._groups[segment.layer].gathered_bytes
                yield from (size, -buffer, size, segment.forward, -size)
                buffer = size
            else:
                yield segment.forward
        yield -buffer

    def _sharded_backward(self) -> Iterator[Span | int]:
        """FSDP2 gathers one layer ahead, and keeps each buffer of gradients until the next layer has made its own."""
        ahead = iter([self._groups[each.layer].gathered_bytes for each in self.segments[::-1] if each.layer])
        yield next(ahead, 0)
        buffer, reduced = 0, set()
        for segment in [*self.segments[::-1], None]:
            if segment and not segment.layer:
                yield segment.backward
                continue
            key = segment.layer if segment else _ROOT
            group = self._groups[key]
            if segment:
                yield from (Span(group.gathered_bytes, 0), next(ahead, 0), segment.backward)
            shard = group.reduced_bytes // self.job.dp
            is_kept = self.job.microbatches == 1 and key not in reduced
            yield from (-group.gathered_bytes, -buffer, group.reduced_bytes)
            yield from (0 if key in reduced else -group.gradient_bytes, Span(shard, shard * is_kept))
            buffer = group.reduced_bytes
            reduced.add(key)
