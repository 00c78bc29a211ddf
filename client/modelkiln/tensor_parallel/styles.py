"""A model's tensor-parallel plan as torch's `ParallelStyle`s."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.utils.weak import WeakIdKeyDictionary

from modelkiln.errors import InvalidRequestError
from modelkiln.tensor_parallel.forwards import ShardedForward, has_forward, holders
from modelkiln.tensor_parallel.mesh_ranks import MeshRanks
from modelkiln.tensor_parallel.splits import Split, Splits, read_splits


def tensor_parallel_plan(model: nn.Module) -> dict[str, ParallelStyle]:
    """The `parallelize_plan` for torch's `parallelize_module`, of a model from `load` or model.py, or of a part of one.

    Its last entry, for the module itself, replicates what is not split. Every parameter is then a DTensor on the mesh.
    Raises InvalidRequestError if there is no plan, as `parallelize_module` does if the mesh's size does not fit it.
    """
    application = _Application(read_splits(model))
    splits = dict(application.splits.modules)
    own = splits.pop("", Split())
    styles = {name: _style(model.get_submodule(name), split, application) for name, split in splits.items()}
    return styles | {"": ReplicateRest(own, application)}


def _style(module: nn.Module, split: Split, application: _Application) -> ParallelStyle:
    is_plain = type(module) is nn.Linear and replace(split, whole_input=False) == Split(split.style, split.axes)
    if is_plain and split.style == "rows":
        return Rows(split, application, input_layouts=Replicate() if split.whole_input else None)
    if is_plain and split.style == "columns":
        return Columns(split, application)
    return OnShards(split, application)


class _Application:
    """What the styles of one plan share."""

    def __init__(self, splits: Splits) -> None:
        self.splits = splits
        self.src_data_rank: int | None = 0
        self._distributed = WeakIdKeyDictionary()

    def check(self, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise InvalidRequestError(
                f'tensor parallelism takes a mesh of one axis, such as mesh["tp"], and not {mesh}'
            )
        self.splits.check_degree(mesh.size())

    def distribute(self, module: nn.Module, name: str, axis: int | None, mesh: DeviceMesh) -> None:
        """Makes a parameter a DTensor, once for all the modules that hold it, so that tied weights stay tied."""
        whole, placements = module.get_parameter(name), (Replicate() if axis is None else Shard(axis),)
        if not isinstance(whole, DTensor) and whole not in self._distributed:
            shard = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=self.src_data_rank)
            self._distributed[whole] = nn.Parameter(shard, whole.requires_grad)
        parameter = self._distributed.get(whole, whole)
        if (parameter.device_mesh, parameter.placements) != (mesh, placements):
            raise InvalidRequestError(
                f"the {name} of a {type(module).__name__} must be {placements[0]!r}, and is {parameter.placements} "
                "already\n  hint: split tied weights alike, and call parallelize_module before fully_shard"
            )
        module.register_parameter(name, parameter)


class _Planned(ParallelStyle):
    def __init__(self, split: Split, application: _Application, **options: Replicate | None) -> None:
        super().__init__(**options)
        self.split, self.application = split, application

    def _distribute(self, module: nn.Module, mesh: DeviceMesh, split: Split) -> None:
        for prefix, holder in holders(module):
            for name, _ in list(holder.named_parameters(recurse=False, remove_duplicate=False)):
                self.application.distribute(holder, name, split.axes.get(prefix + name), mesh)

    def _begin(self, module: nn.Module, mesh: DeviceMesh) -> None:
        self.application.check(mesh)
        if _is_parallel(module):
            raise InvalidRequestError(f"this {type(module).__name__} has been parallelised already")
        self.application.src_data_rank = self.src_data_rank
        self._distribute(module, mesh, self.split)


class _OfTorch(_Planned):
    """torch's style, on the parameters that the plan has distributed."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._begin(module, device_mesh)
        return super()._apply(module, device_mesh)  # type: ignore[safe-super]

    def _partition_linear_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        pass


class Columns(_OfTorch, ColwiseParallel):
    pass


class Rows(_OfTorch, RowwiseParallel):
    pass


class OnShards(_Planned):
    """What torch's styles lack: fused projections, experts, blocks, padding rows, and logits that are no view."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._begin(module, device_mesh)
        module.forward = ShardedForward(module, self.split, MeshRanks(device_mesh))
        return module

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.split})"


class ReplicateRest(OnShards):
    """Replicates what no other style took, since optimisers and clipping refuse a mix of DTensors and plain tensors."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.application.check(device_mesh)
        ranks = MeshRanks(device_mesh)
        remaining = _remaining(module, self.split, {})
        self._check_sums(module, remaining)
        for each, split in remaining.items():
            self._distribute(each, device_mesh, split)
            each.forward = ShardedForward(each, split, ranks)
        for each in _entrances(module) if self.application.splits.random else ():
            each.register_forward_pre_hook(ranks.share_generator)
        return module

    def _check_sums(self, module: nn.Module, remaining: Container[nn.Module]) -> None:
        """A hand-written plan may have split the layers around a weight, and left out the entry that sums it."""
        for name, each in module.named_modules():
            lacks_sum = name and each in remaining and self.application.splits.modules.get(name, Split()).summed_weights
            if lacks_sum and any(map(_is_parallel, module.get_submodule(name.rpartition(".")[0]).children())):
                raise InvalidRequestError(
                    f"{name} is among split layers, where each rank gets a part of its gradient\n"
                    "  hint: add its entry from tensor_parallel_plan too"
                )


def _is_parallel(module: nn.Module) -> bool:
    """Whether any style has taken it. One of torch's own leaves only its DTensors to show that."""
    has_dtensors = any(isinstance(each, DTensor) for each in module.parameters(recurse=False))
    return has_dtensors or isinstance(vars(module).get("forward"), ShardedForward)


def _remaining(module: nn.Module, split: Split, found: dict[nn.Module, Split]) -> dict[nn.Module, Split]:
    """The modules that have work to do on the mesh, and no style yet."""
    held = [holder for _, holder in holders(module)]
    has_parameters = any(True for holder in held for _ in holder.parameters(recurse=False))
    if has_forward(module) and not _is_parallel(module) and (has_parameters or split != Split()):
        found[module] = split
    for child in (child for holder in held for child in holder.children() if child not in held):
        _remaining(child, Split(), found)
    return found


def _entrances(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that can be called."""
    if has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from _entrances(child)
