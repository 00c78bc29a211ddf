"""The backward pass: finds the gradients that must be summed over the ranks, and the modules that can sum them.

A whole value that meets a shard gets only this rank's part of its gradient. That part flows back through formulas, and
is summed at the first module's input or parameter. No value may get both such a part and a complete gradient, since
the sum would count the second once for each rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.analysis.tensor_parallel.layers import builtin_name, is_plain
from modelkiln_service.analysis.tensor_parallel.placement import wrong
from modelkiln_service.analysis.tensor_parallel.propagation import PlacedGraph, PlacedStep
from modelkiln_service.analysis.tensor_parallel.sites import Findings, Site
from modelkiln_service.plan.model import Layer, Ref, join, refs_in
from modelkiln_service.plan.tensor_parallel import Split

_SUMMING_LAYERS = ("Identity", "Parameter", "Linear", "Embedding", "LayerNorm", "RMSNorm")


class Gradient(NamedTuple):
    """What a whole value's readers give it."""

    is_complete: bool = False
    partial_at: Site | None = None
    """A node at which it meets a shard."""

    def plus(self, other: Gradient) -> Gradient:
        return Gradient(self.is_complete or other.is_complete, other.partial_at or self.partial_at)


COMPLETE = Gradient(is_complete=True)


class Treatment(NamedTuple):
    """All that the plan does to one module, for one call of it."""

    split: Split | None = None
    summed_inputs: tuple[str, ...] = ()
    summed_weights: tuple[str, ...] = ()
    has_experts: bool = False


@dataclass
class Backward:
    findings: Findings
    calls: list[tuple[str, Treatment, Site]] = field(default_factory=list)
    """Each call of a block, or of a layer that may have a treatment, by key, the last first."""

    def through_graph(
        self, placed: PlacedGraph, outputs: Mapping[str, Gradient], key: str, site: Site, split: Split | None = None
    ) -> tuple[str, ...]:
        """Gives the inputs that get a gradient."""
        gradients: defaultdict[Ref, Gradient] = defaultdict(Gradient)
        for port, gradient in outputs.items():
            ref = placed.graph.results[port]
            gradients[ref] = gradients[ref].plus(gradient)
        for each in reversed(placed.steps):
            results = {port: gradients[ref] for port, ref in each.results.items() if _needs_gradient(placed, ref)}
            inner_site = site.at(placed.graph, each.path, each.step)
            for port, gradient in self._through_step(each, results, join(key, each.key), inner_site).items():
                for ref in refs_in(each.step.inputs[port]):
                    gradients[ref] = gradients[ref].plus(gradient)
        inputs = {name: gradients[Ref(name)] for name in placed.graph.inputs if _needs_gradient(placed, Ref(name))}
        summed = tuple(name for name, gradient in inputs.items() if self._must_sum(gradient, join(site.path, name)))
        self.calls.append((key, Treatment(split, summed, has_experts=placed.has_experts), site))
        return tuple(name for name, gradient in inputs.items() if any(gradient))

    def _through_step(
        self, each: PlacedStep, results: Mapping[str, Gradient], key: str, site: Site
    ) -> dict[str, Gradient]:
        """The gradient of each operand, by port."""
        gradient, flow = Gradient(), each.flow
        for result in results.values():
            gradient = gradient.plus(result)
        if gradient.partial_at and (each.split or flow.is_reduced):
            self._refuse(gradient.partial_at, f"the result of {site.path}, which the ranks make together")
        if each.inner:
            outputs = dict.fromkeys(each.results, COMPLETE) if each.split else results
            return dict.fromkeys(self.through_graph(each.inner, outputs, key, site, each.split), COMPLETE)
        if each.split:
            self.calls.append((key, Treatment(each.split), site))
            return dict.fromkeys(each.step.inputs, COMPLETE)
        if isinstance(layer := each.operation, Layer):
            weights = tuple(weight.name for weight in layer.weights if weight.trainable)
            if weights or builtin_name(layer) == "Identity":
                return self._through_module(each, layer, weights, gradient, key, site)
            if layer.weights:
                self.calls.append((key, Treatment(), site))
        operands: defaultdict[str, Gradient] = defaultdict(Gradient)
        partial = Gradient(partial_at=site)
        for ports, given in ((flow.inherited, gradient), (flow.partial, partial), (flow.complete, COMPLETE)):
            for port in ports:
                operands[port] = operands[port].plus(given)
        return operands

    def _through_module(
        self, each: PlacedStep, layer: Layer, weights: tuple[str, ...], gradient: Gradient, key: str, site: Site
    ) -> dict[str, Gradient]:
        ports = tuple(each.flow.inherited)
        is_summed = each.meets_shard or self._must_sum(gradient, site.path)
        if gradient.partial_at and not (builtin_name(layer) in _SUMMING_LAYERS and is_plain(layer)):
            self._refuse(gradient.partial_at, f"the result of {site.path}, which cannot sum its own gradients")
        floating = tuple(port for port in ports if layer.inputs[port].dtype.is_floating)
        self.calls.append((key, Treatment(None, floating, weights) if is_summed else Treatment(), site))
        return dict.fromkeys(ports, COMPLETE) if any(gradient) else {}

    def _must_sum(self, gradient: Gradient, name: str) -> bool:
        if gradient.partial_at and gradient.is_complete:
            self._refuse(gradient.partial_at, f"{name}, which whole nodes read too")
        return gradient.partial_at is not None

    def _refuse(self, site: Site, what: str) -> None:
        hint = "pass the whole value through an Identity node just for this use: that module sums the gradient"
        self.findings.report(site, wrong(f"gives only this rank's part of a gradient to {what}", hint))


def _needs_gradient(placed: PlacedGraph, ref: Ref) -> bool:
    value = placed.values[ref]
    return value.has_gradient and value.shard is None
