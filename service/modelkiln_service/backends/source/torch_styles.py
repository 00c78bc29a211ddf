"""The generated code that keeps a block right under a hand-written plan of torch's own tensor-parallel styles.

`ColwiseParallel` runs without an error on a fused projection, and beside a norm that all heads share. The first gives
wrong results, which this refuses. The second gives each rank a part of the norm's gradient, which this sums.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from modelkiln.split_marks import SPLIT_ATTRIBUTE
from modelkiln_service import code
from modelkiln_service.plan.model import Graph, Layer, join

_WATCH_SHARDS = code.helper(
    "_watch_shards",
    '''
    def _watch_shards(block: nn.Module, attribute: str) -> None:
        """Under a hand-written tensor-parallel plan, sees to what ColwiseParallel alone would leave wrong."""
        if "_is_watched" in block.__dict__ or not any(child._forward_hooks for child in block.children()):
            return
        splits = {child: getattr(child, attribute).split for child in block.children() if hasattr(child, attribute)}
        columns = [child for child, split in splits.items() if split.get("style") == "columns"]
        if any(hasattr(getattr(layer, "weight", None), "device_mesh") for layer in columns):
            from functools import partial

            block._is_watched = True
            # modelkiln's own styles put in a `forward` that has ranks, and need nothing more.
            left = {child: split for child, split in splits.items() if not hasattr(child.forward, "ranks")}
            for layer in (layer for layer in columns if layer in left and isinstance(layer, nn.Linear)):
                layer.register_forward_hook(partial(_after_columns, left, columns))


    def _after_columns(splits: dict, columns: list, layer: nn.Linear, inputs: tuple, output: torch.Tensor) -> None:
        if output.size(-1) == layer.out_features:
            return
        if "parts" in splits[layer]:
            raise ValueError(
                f"{layer} is {splits[layer]['parts']} fused projections, which ColwiseParallel cuts in the wrong "
                "places: gather its output, or use modelkiln.tensor_parallel_plan"
            )
        if not all(hasattr(each.weight, "device_mesh") for each in columns):
            return
        from functools import partial

        mesh = layer.weight.device_mesh
        for module, split in splits.items():
            for weight in map(module.get_parameter, split.get("summed_weights", ())):
                if weight.requires_grad and not hasattr(weight, "device_mesh") and not hasattr(weight, "_is_summed"):
                    weight._is_summed = True
                    weight.register_hook(partial(_sum_over_ranks, mesh))
            if "summed_inputs" in split and not hasattr(module, "_is_summed"):
                module._is_summed = True
                module.register_full_backward_hook(partial(_sum_inputs, mesh, split["summed_inputs"]))


    def _sum_inputs(mesh, positions: list, module: nn.Module, gradients: tuple, of_outputs: tuple) -> tuple:
        return tuple(_sum_over_ranks(mesh, each) if at in positions else each for at, each in enumerate(gradients))


    def _sum_over_ranks(mesh, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            torch.distributed.all_reduce(gradient, group=mesh.get_group(mesh.ndim - 1))
        return gradient
    ''',
)


def watched_blocks(entries: Mapping[str, Mapping[str, Any]], modules: Mapping[str, Graph | Layer]) -> set[Graph]:
    """The blocks that hold a layer which torch can split by columns, and need more than that."""
    watched = set()
    for key, block in modules.items():
        if isinstance(block, Graph):
            children = [child for step in block.steps if (child := join(key, step.attribute)) in entries]
            has_columns = any(
                entries[child].get("style") == "columns" and isinstance(modules[child], Layer) for child in children
            )
            needs = {need for child in children for need in entries[child]}
            if has_columns and not needs.isdisjoint(["parts", "summed_weights", "summed_inputs"]):
                watched.add(block)
    return watched


def watch_shards() -> list[ast.stmt]:
    """For the start of such a block's `forward`."""
    return code.statements(
        "if not torch.jit.is_scripting(): watch(self, attribute)", watch=_WATCH_SHARDS, attribute=SPLIT_ATTRIBUTE
    )
