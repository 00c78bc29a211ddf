"""What the first of several ranks holds and allocates, with no process group. Memory estimates run this."""

from __future__ import annotations

from torch import Tensor, nn

from modelkiln.tensor_parallel.forwards import ShardedForward
from modelkiln.tensor_parallel.ranks import Ranks
from modelkiln.tensor_parallel.splits import read_splits


def as_one_rank(model: nn.Module, degree: int) -> nn.Module:
    """Turns a model, or a part of one, into rank 0's in place. Its shapes are right, and its values mean nothing.

    No shape depends on data, so it runs on fake tensors: the experts of each rank get an even share of the rows.
    """
    splits = read_splits(model)
    splits.check_degree(degree)
    ranks = _FirstRank(0, degree)
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for name, split in splits.modules.items():
        module = model.get_submodule(name)
        module.forward = forward = ShardedForward(module, split, ranks)
        for holder, attribute, key in forward.parameters:
            if key in split.axes:
                whole = holder.get_parameter(attribute)
                if whole not in shards:
                    shard = ranks.shard(whole.detach(), split.axes[key]).clone()
                    shards[whole] = nn.Parameter(shard, whole.requires_grad)
                holder.register_parameter(attribute, shards[whole])
    return model


class _FirstRank(Ranks):
    def local(self, parameter: Tensor) -> Tensor:
        return parameter

    def own_rows(self, ends: Tensor, rows: int) -> range:
        return self.span(rows)

    def _all_reduce(self, x: Tensor) -> None:
        pass

    def _all_gather(self, result: list[Tensor], x: Tensor) -> None:
        pass

    def _all_to_all(self, result: Tensor, x: Tensor, received: list[int], sent: list[int]) -> None:
        pass
