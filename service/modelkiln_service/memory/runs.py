"""Runs a training step or an inference pass on a fake model, and cuts it into segments at its layers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from modelkiln_service.memory.fake_model import FakeModel
from modelkiln_service.memory.meter import storage_bytes, storage_id, tensors_in
from modelkiln_service.memory.profiles import seed_gradients
from modelkiln_service.memory.spans import Run, Segment
from modelkiln_service.memory.stand_ins import StandIns
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import evaluate


class Runner:
    def __init__(self, plan: Plan, model: FakeModel) -> None:
        self._plan, self._model, self._stand_ins = plan, model, StandIns(plan, model)
        self._segments: list[Segment] = []
        self._in_backward = 0
        """The segment that the backward pass has reached."""

    def infer(self, sizes: Mapping[str, int]) -> Run:
        return self._stand_ins.faithful_run(partial(self._infer, sizes))

    def train(self, sizes: Mapping[str, int]) -> Run:
        return self._stand_ins.faithful_run(partial(self._train, sizes))

    def _infer(self, sizes: Mapping[str, int]) -> Run:
        with self._model.meter.aside(), torch.no_grad():
            self._model.module.eval()
            self._forward(self._inputs(sizes))
        return Run(self._segments)

    def _train(self, sizes: Mapping[str, int]) -> Run:
        model, stand_ins = self._model, self._stand_ins
        model.module.train()
        with model.watching_gradients(model.module) as reached, model.meter.aside():
            inputs = self._inputs(sizes)
            with model.recording_saved():
                outputs = list(tensors_in(self._forward(inputs)))
            loss = _loss(model.job.loss, outputs)
            run = Run(self._segments, model.meter.cut(), caveats=model.meter.caveats)
            self._in_backward = len(self._segments) - 1
            model.meter.backward(loss)
            self._reach(-1)
        run.trained = reached | stand_ins.trained
        return run

    def _inputs(self, sizes: Mapping[str, int]) -> list[torch.Tensor | None]:
        given = self._model.job.inputs(self._plan)
        return [
            torch.empty([evaluate(size, sizes) for size in each.shape], dtype=getattr(torch, each.dtype))
            if name in given
            else None
            for name, each in self._plan.root.inputs.items()
        ]

    def _forward(self, inputs: list[torch.Tensor | None]) -> Any:
        self._segments = [Segment()]
        with ExitStack() as hooks, self._model.autocast():
            for key, layer in self._model.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, key)))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            result = self._model.module(*inputs)
        self._stand_ins.cached.clear()
        self._end_segment()
        return result

    def _enter(self, key: str, layer: nn.Module, args: Any) -> None:
        if len(self._segments) == 1:
            self._leave(layer, (), args)
        segment = self._segments[-1]
        segment.layer, segment.input_bytes = key, storage_bytes(args)
        segment.weights.update(self._model.keys[storage_id(each)] for each in (*layer.parameters(), *layer.buffers()))

    def _leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        """Ends a segment. Its backward pass begins when the first of its results is about to be differentiated."""
        self._end_segment()
        index = len(self._segments) - 1
        for each in tensors_in(result):
            if each.grad_fn:
                each.register_hook(lambda _: self._reach(index))
        self._segments.append(Segment())

    def _end_segment(self) -> None:
        meter, keys, segment = self._model.meter, self._model.keys, self._segments[-1]
        segment.forward, segment.saved = meter.cut(), self._model.saved.take()
        read = [keys[each] for each in meter.take_read() if each in keys]
        segment.weights.update(read)
        self._stand_ins.bypassed.update(self._model.weights[key].layer for key in read)

    def _reach(self, index: int) -> None:
        if index < self._in_backward:
            self._segments[self._in_backward].backward = self._model.meter.cut()
            self._in_backward = index


def _loss(name: str, outputs: list[torch.Tensor]) -> torch.Tensor:
    if name == "cross_entropy":
        logits = outputs[0].reshape(-1, outputs[0].size(-1)).float()
        outputs = [functional.cross_entropy(logits, torch.empty(len(logits), dtype=torch.int64)), *outputs[1:]]
    return seed_gradients(outputs)
