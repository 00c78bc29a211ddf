"""Tying again the tensors that are one in the build. `to_empty` and tensor parallelism both untie them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from modelkiln.loading.places import Role
from modelkiln.loading.shards import is_distributed
from modelkiln.loading.targets import Target


class BrokenTie(NamedTuple):
    owner: Target
    alias: Target

    @property
    def is_mendable(self) -> bool:
        """Tensors that are laid out or trained differently cannot be one."""
        owner, alias = self.owner.tensor, self.alias.tensor
        if _layout(self.owner) != _layout(self.alias):
            return False
        return owner.device == alias.device or owner.is_meta or alias.is_meta


def broken_ties(targets: Sequence[Target]) -> list[BrokenTie]:
    """Within one model. A second tensor with the same key is a copy that was made on purpose."""
    groups: dict[tuple[str, str], dict[str, Target]] = defaultdict(dict)
    for target in targets:
        if target.stored.aliases and target.place.role is Role.BASE:
            groups[target.place.root, target.stored.name].setdefault(target.key, target)
    pairs = (BrokenTie(owner, alias) for owner, *aliases in map(dict.values, groups.values()) for alias in aliases)
    return [pair for pair in pairs if pair.owner.tensor is not pair.alias.tensor]


def tie_misfits(targets: Sequence[Target]) -> Iterator[str]:
    first: dict[int, Target] = {}
    for target in targets:
        if (other := first.setdefault(id(target.tensor), target)).stored.name != target.stored.name:
            yield f"{target.name} is tied to {other.name}, and the build has different weights for them"
    for tie in broken_ties(targets):
        # These wrappers keep their own references to the tensors that they found.
        if tie.is_mendable and any(end.place.under_ddp or end.place.under_fsdp for end in tie):
            yield (
                f"{tie.alias.name} is {tie.owner.name} in the build, and was apart from it when DDP or FSDP2 took "
                "them: tie them again before wrapping the module, and leave out to_empty"
            )


def mend(model: nn.Module, ties: Sequence[BrokenTie]) -> None:
    owners = {id(tie.alias.tensor): tie.owner.tensor for tie in ties}
    for module in model.modules() if owners else ():
        members = module.named_parameters, module.named_buffers
        for name, tensor in [each for named in members for each in named(recurse=False, remove_duplicate=False)]:
            if id(tensor) in owners:
                setattr(module, name, owners[id(tensor)])


def _layout(target: Target) -> tuple[object, ...]:
    tensor = target.tensor
    sharding = (tensor.device_mesh, tensor.placements) if is_distributed(tensor) else None
    return type(tensor), tensor.dtype, tensor.requires_grad, sharding
