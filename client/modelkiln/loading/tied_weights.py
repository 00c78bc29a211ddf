"""Weight tying: finds and restores the build's ties, which `to_empty` and tensor parallelism both break."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from modelkiln.loading.fill_plan import FillTarget
from modelkiln.loading.key_mapping import PeftRole
from modelkiln.loading.shards import is_distributed
from modelkiln.loading.swapping import tensor_attributes


class BrokenTie(NamedTuple):
    owner: FillTarget
    alias: FillTarget

    @property
    def can_be_retied(self) -> bool:
        """Tensors that are laid out or trained differently cannot be tied."""
        owner, alias = self.owner.tensor, self.alias.tensor
        if _layout(self.owner) != _layout(self.alias):
            return False
        return owner.device == alias.device or owner.is_meta or alias.is_meta


def broken_ties(targets: Sequence[FillTarget]) -> list[BrokenTie]:
    """Ties are looked for within each model. A second tensor with the same key is a copy that was made on purpose."""
    groups: dict[tuple[str, str], dict[str, FillTarget]] = defaultdict(dict)
    for target in targets:
        if target.stored.aliases and target.location.role is PeftRole.BASE:
            groups[target.location.root, target.stored.name].setdefault(target.key, target)
    pairs = (BrokenTie(owner, alias) for owner, *aliases in map(dict.values, groups.values()) for alias in aliases)
    return [pair for pair in pairs if pair.owner.tensor is not pair.alias.tensor]


def tie_mismatches(targets: Sequence[FillTarget]) -> Iterator[str]:
    first: dict[int, FillTarget] = {}
    for target in targets:
        if (other := first.setdefault(id(target.tensor), target)).stored.name != target.stored.name:
            yield f"{target.name} is tied to {other.name}, and the build has different weights for them"
    for tie in broken_ties(targets):
        # These wrappers keep their own references to the tensors that they found.
        if tie.can_be_retied and any(end.location.under_ddp or end.location.under_fsdp for end in tie):
            yield (
                f"{tie.alias.name} is {tie.owner.name} in the build, and was apart from it when DDP or FSDP2 took "
                "them: tie them again before wrapping the module, and leave out to_empty"
            )


def retie(model: nn.Module, ties: Sequence[BrokenTie]) -> None:
    owners = {id(tie.alias.tensor): tie.owner.tensor for tie in ties}
    for module, name, tensor in tensor_attributes(model) if owners else ():
        if id(tensor) in owners:
            setattr(module, name, owners[id(tensor)])


def _layout(target: FillTarget) -> tuple[object, ...]:
    tensor = target.tensor
    sharding = (tensor.device_mesh, tensor.placements) if is_distributed(tensor) else None
    return type(tensor), tensor.dtype, tensor.requires_grad, sharding
