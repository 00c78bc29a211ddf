"""Normalisation over a batch, a sample, a group of channels or the last axes."""

from collections.abc import Iterator, Mapping

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, call_in_float32, known, lazy, variants
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.initialisers import ONES, ZEROS, Weight
from modelkiln_service.catalog.params import Count, FixedShape, Flag, NonNegative, Positive, Real
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import Constraints, DType, Size, TensorType, checks, format_shape
from modelkiln_service.shapes.rules import normalisation

_BATCH_FORMS = (["N, C, ..."], ["N, C", "N, C, L"], ["N, C, H, W"], ["N, C, D, H, W"])
"""By the number of spatial axes. SyncBatchNorm takes any, and counts as 0."""

_SYNC_BATCH_NORM = code.helper(
    "_SyncBatchNorm",
    '''
    class _SyncBatchNorm(nn.SyncBatchNorm):
        """torch's layer, made scriptable. TorchScript has no process groups, so there each process stands alone."""

        def forward(self, input: torch.Tensor) -> torch.Tensor:
            if not torch.jit.is_scripting():
                return super().forward(input)
            momentum = 0.0 if self.momentum is None else self.momentum
            if self.num_batches_tracked is not None:
                if self.training:
                    self.num_batches_tracked.add_(1)
                    if self.momentum is None:
                        momentum = 1.0 / float(self.num_batches_tracked)
            from_batch = self.training or not self.track_running_stats
            mean, variance = self.running_mean, self.running_var
            return F.batch_norm(input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps)
    ''',
)
_BATCH_COUNT = Weight("num_batches_tracked", (), ZEROS, trainable=False, dtype=DType.INT64)


def scale_and_shift(shape: tuple[int, ...], *, bias: bool, prefix: str = "") -> Iterator[Weight]:
    yield Weight(f"{prefix}weight", shape, ONES)
    if bias:
        yield Weight(f"{prefix}bias", shape, ZEROS)


def _normalised(context: InferContext, *, has_weights: bool) -> TensorType:
    """The input. torch's norms take half precision beside float32 weights."""
    if not has_weights:
        return checks.of_dtype(context, checks.FLOATING)
    return checks.of_dtype(
        context, checks.HALF | {context.dtype} if context.dtype is DType.FLOAT32 else (context.dtype,)
    )


class _RunningNorm(Builtin):
    num_features: Count | None = None
    eps: Positive = 1e-5
    momentum: Real | None = 0.1
    affine: Flag = True
    track_running_stats: Flag = True
    bias: Flag = True

    def weights(self) -> Iterator[Weight]:
        shape = (known(self.num_features),)
        if self.affine:
            yield from scale_and_shift(shape, bias=self.bias)
        if self.track_running_stats:
            yield Weight("running_mean", shape, ZEROS, trainable=False)
            yield Weight("running_var", shape, ONES, trainable=False)
            yield _BATCH_COUNT

    def _check_channels(self, context: InferContext, channels: Size) -> None:
        has_weights = self.affine or self.track_running_stats
        channels = context.constraints.simplify(channels)
        if has_weights or (self.num_features is None and isinstance(channels, int)):
            context.size_param("num_features", self.num_features, channels, "channels")
        elif self.num_features is None:
            context.filled["num_features"] = 1
        elif isinstance(channels, int) and channels != self.num_features:
            message = f"has num_features {self.num_features}, which it ignores, and gets {channels} channels"
            checks.warn(context, "num_features", message, "leave num_features out")
            context.filled["num_features"] = channels


class _BatchNorm(_RunningNorm):
    """Normalises each channel over the batch and the spatial axes."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        self._check_channels(context, checks.of_rank(context, *_BATCH_FORMS[self.axes]).shape[1])
        tensor = _normalised(context, has_weights=self.affine or self.track_running_stats)
        normalisation.over_batch(context, may_evaluate=self.track_running_stats)
        return {"output": tensor}

    def training_obstacle(self, inputs: Mapping[str, TensorType], sizes: Constraints) -> str | None:
        shape = [sizes.simplify(size) for size in inputs["input"].shape]
        if any(size != 1 for size in (shape[0], *shape[2:])):
            return None
        return f"cannot train on {format_shape(shape)}, which has one value in each channel"


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over all the processes of a group. In TorchScript, each process stands alone."""

    process_group: None = None

    def constructor(self, dtype: DType) -> Expr | None:
        return code.call(_SYNC_BATCH_NORM, (), self.keywords())


class _InstanceNorm(_RunningNorm):
    """Normalises each channel of each sample over its spatial axes."""

    eps: NonNegative = 1e-5
    affine: Flag = False
    track_running_stats: Flag = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        leading, sizes = checks.spatial(context, self.axes)
        if self.affine or self.track_running_stats:
            checks.not_empty(context)
        self._check_channels(context, leading[-1])
        tensor = _normalised(context, has_weights=self.affine)
        normalisation.needs_several(context, sizes, "in each channel of a sample")
        return {"output": tensor}


class GroupNorm(Builtin):
    """Normalises each group of channels of each sample."""

    num_groups: Count
    num_channels: Count | None = None
    eps: NonNegative = 1e-5
    affine: Flag = True
    bias: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        if self.num_channels and self.num_channels % self.num_groups:
            reason = f"which does not divide its {self.num_channels} channels"
            yield self.refuse("num_groups", reason, "choose a divisor of num_channels")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        _normalised(context, has_weights=self.affine)
        tensor = checks.of_rank(context, "N, C, ...")
        if self.affine or self.num_channels is None:
            context.size_param("num_channels", self.num_channels, tensor.shape[1], "channels")
        normalisation.over_groups(context, self.num_groups)
        return {"output": tensor}

    def weights(self) -> Iterator[Weight]:
        if self.affine:
            yield from scale_and_shift((known(self.num_channels),), bias=self.bias)


class _LastAxesNorm(Builtin):
    normalized_shape: FixedShape | None = None
    elementwise_affine: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        if self.normalized_shape == ():
            yield self.refuse("normalized_shape", "which names no axis", "leave it out to normalise the last axis")

    def _check_shape(self, context: InferContext) -> None:
        given, shape = self.normalized_shape, checks.of_rank(context, "..., features").shape
        if given is None or len(given) == 1:
            size = context.size_param("normalized_shape", given[0] if given else None, shape[-1], "features")
            if given is None:
                context.filled["normalized_shape"] = (size,)
        elif len(shape) < len(given) or not all(map(context.constraints.equal, shape[-len(given) :], given)):
            wants, hint = format_shape(("...", *given)), "normalized_shape lists the last sizes of the input"
            raise context.mismatch(
                "input", wants, expected=wants, actual=format_shape(shape), hint=hint, param="normalized_shape"
            )

    def keywords(self) -> dict[str, object]:
        shape = self.normalized_shape or ()
        return super().keywords() | {"normalized_shape": shape[0] if len(shape) == 1 else shape}


class LayerNorm(_LastAxesNorm):
    """Normalises the last axes: by default, the last one."""

    eps: NonNegative = 1e-5
    bias: Flag = True

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        self._check_shape(context)
        return {"output": _normalised(context, has_weights=self.elementwise_affine)}

    def weights(self) -> Iterator[Weight]:
        if self.elementwise_affine:
            yield from scale_and_shift(self.normalized_shape or (), bias=self.bias)


class RMSNorm(_LastAxesNorm):
    """Divides the last axes by their root mean square: by default, the last one."""

    eps: NonNegative | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        self._check_shape(context)
        return {"output": checks.of_dtype(context, checks.FLOATING)}

    def weights(self) -> Iterator[Weight]:
        if self.elementwise_affine:
            yield from scale_and_shift(self.normalized_shape or (), bias=False)


class LocalResponseNorm(Builtin):
    """Divides each value by a power of the energy in the `size` channels around it."""

    size: Count
    alpha: Real = 1e-4
    beta: Real = 0.75
    k: Real = 1.0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.of_rank(context, "N, C, L, ...")
        tensor = checks.of_dtype(context, checks.FLOATING | {DType.INT64})
        return {"output": tensor.with_dtype(checks.floating_result(tensor.dtype))}

    def call(self, call: Call) -> Expr:
        return call_in_float32(call) if call.types["input"].rank > 3 else super().call(call)


BatchNorm1d, BatchNorm2d, BatchNorm3d = variants(_BatchNorm)
InstanceNorm1d, InstanceNorm2d, InstanceNorm3d = variants(_InstanceNorm)
LazyBatchNorm1d = lazy(BatchNorm1d, "num_features")
LazyBatchNorm2d = lazy(BatchNorm2d, "num_features")
LazyBatchNorm3d = lazy(BatchNorm3d, "num_features")
LazyInstanceNorm1d = lazy(InstanceNorm1d, "num_features", affine=True, track_running_stats=True)
LazyInstanceNorm2d = lazy(InstanceNorm2d, "num_features", affine=True, track_running_stats=True)
LazyInstanceNorm3d = lazy(InstanceNorm3d, "num_features", affine=True, track_running_stats=True)
