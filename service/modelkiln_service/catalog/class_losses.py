"""Losses whose input has an axis of classes."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated

from modelkiln_service import code
from modelkiln_service.catalog import params
from modelkiln_service.catalog.builtin import Builtin, dense_weights, known
from modelkiln_service.catalog.component import Call, InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.loss import INTEGERS, ClassWeights, Loss
from modelkiln_service.catalog.params import Count, Flag, Integer, Natural, Positive, Probability, Real
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, Shape, TensorType, checks

_ADAPTIVE_SOFTMAX = code.helper(
    "_AdaptiveLogSoftmaxWithLoss",
    '''
    class _AdaptiveLogSoftmaxWithLoss(nn.AdaptiveLogSoftmaxWithLoss):
        """torch's layer, made scriptable. Each cluster still sees only the samples whose target it holds."""

        # Without annotations of its own, TorchScript would read those of the base class, and fail on them.
        cutoffs: list[int]

        def forward(self, input: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            samples, labels = input.reshape(-1, self.in_features), target.reshape(-1)
            in_head = labels
            output = samples.new_zeros(samples.size(0))
            for index, cluster in enumerate(self.tail):
                low, high = self.cutoffs[index], self.cutoffs[index + 1]
                in_head = torch.where(labels >= low, self.shortlist_size + index, in_head)
                is_last = high == self.n_classes
                rows = (labels >= low if is_last else (labels >= low) & (labels < high)).nonzero().squeeze(1)
                within = F.log_softmax(cluster(samples[rows]), dim=1).gather(1, labels[rows].unsqueeze(1) - low)
                output = output.index_add(0, rows, within.squeeze(1))
            output = output + F.log_softmax(self.head(samples), dim=1).gather(1, in_head.unsqueeze(1)).squeeze(1)
            return output.reshape(target.shape), -output.mean()

        @torch.jit.export
        def log_prob(self, input: torch.Tensor) -> torch.Tensor:
            head = F.log_softmax(self.head(input), dim=-1)
            parts = [head.narrow(-1, 0, self.shortlist_size)]
            for index, cluster in enumerate(self.tail):
                parts.append(F.log_softmax(cluster(input), dim=-1) + head.narrow(-1, self.shortlist_size + index, 1))
            return torch.cat(parts, dim=-1)
    ''',
)


def _class_indices(context: InferContext, shape: Shape, *, bytes_too: bool = False) -> None:
    checks.of_dtype(context, (DType.UINT8, DType.INT64) if bytes_too else (DType.INT64,), "target")
    checks.of_shape(context, "target", shape, "a target is a class index; the input's classes are on axis 1")


class _Likelihood(Loss):
    weight: ClassWeights | None = None
    ignore_index: Integer = -100

    def _samples(self, context: InferContext) -> Shape:
        """The input's shape without its classes."""
        shape = checks.of_rank(context, "N, C, ...", "C").shape
        axis = min(len(shape) - 1, 1)
        if not context.inputs["target"].dtype.is_floating and context.constraints.may_be_empty(shape[axis]):
            checks.long_enough(context, axis, 1, param="", hint="a target needs a class to point at")
        self.check_weights(context, "weight", axis)
        return shape[:axis] + shape[axis + 1 :]

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        samples = self._samples(context)
        _class_indices(context, samples, bytes_too=len(samples) < 2)
        return self.reduced(samples, checks.of_dtype(context, checks.FLOATING).dtype)


class NLLLoss(_Likelihood):
    """The negative log-probability of the target class. The classes are on axis 1."""

    function = "F.nll_loss"


class CrossEntropyLoss(_Likelihood):
    """The cross-entropy of logits against class indices or probabilities. The classes are on axis 1."""

    function = "F.cross_entropy"
    target_dtypes = checks.FLOATING

    label_smoothing: Probability = 0.0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        if not context.inputs["target"].dtype.is_floating:
            if self.label_smoothing:
                checks.of_dtype(context, (DType.INT64,), "target")
            return super().infer(context)
        samples = self._samples(context)
        hint = "a floating target holds a probability for each class; class indices are int64"
        checks.of_shape(context, "target", context.inputs["input"].shape, hint)
        if self.ignore_index >= 0:
            raise self.refuse("ignore_index", "and a target of probabilities", "leave it out")
        return self.reduced(samples, self.result_dtype(context))

    def format_obstacle(self, format_name: str, inputs: Mapping[str, TensorType]) -> str | None:
        is_soft = self.label_smoothing or inputs["target"].dtype.is_floating
        return "has soft or smoothed labels, which ONNX's loss lacks" if format_name == "onnx" and is_soft else None


class MultiMarginLoss(Loss):
    """The hinge loss of each other class against the target class."""

    function = "F.multi_margin_loss"
    has_half_kernel = False

    p: Count = 1
    margin: Real = 1.0
    weight: ClassWeights | None = None

    def conflicts(self) -> Iterator[Problem]:
        if self.p > 2:
            yield self.refuse("p", "which should be 1 or 2", "use 1 for the hinge, or 2 for its square")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        samples = checks.of_rank(context, "N, C", "C").shape[:-1]
        _class_indices(context, samples)
        self.check_weights(context, "weight", -1)
        return self.reduced(samples, checks.of_dtype(context, checks.FLOATING).dtype)


class MultiLabelMarginLoss(Loss):
    """The hinge loss of each other class against each target class. A target lists classes, up to a -1."""

    function = "F.multilabel_margin_loss"
    has_half_kernel = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = checks.of_rank(context, "N, C", "C").shape
        _class_indices(context, shape)
        return self.reduced(shape[:-1], checks.of_dtype(context, checks.FLOATING).dtype)


class MultiLabelSoftMarginLoss(Loss):
    """The mean binary cross-entropy of logits along the last axis."""

    function = "F.multilabel_soft_margin_loss"

    weight: ClassWeights | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = checks.of_rank(context, "..., C").shape
        checks.of_shape(context, "target", shape, "give a 0 or 1 for each class")
        self.check_weights(context, "weight", -1, broadcasts=True)
        return self.reduced(shape[:-1], self.result_dtype(context))


class CTCLoss(Loss):
    """The connectionist temporal classification loss. Time comes first, and the targets are padded or joined."""

    input_ports = tuple(map(Port, ("log_probs", "targets", "input_lengths", "target_lengths")))
    function = "F.ctc_loss"
    has_half_kernel = False

    blank: Natural = 0
    zero_infinity: Flag = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        dtype = checks.of_dtype(context, checks.FLOATING, "log_probs").dtype
        batch = checks.of_rank(context, "T, N, C", "T, C", port="log_probs").shape[1:-1]
        hint = "blank is a class's index"
        checks.long_enough(context, -1, self.blank + 1, param="blank", hint=hint, port="log_probs")
        checks.of_dtype(context, checks.INDICES, "targets")
        targets = checks.of_rank(context, *(("N, S", "S") if batch else ("S",)), port="targets")
        if targets.rank == 2:
            checks.of_shape(context, "targets", (*batch, targets.shape[1]), "log_probs has its batch on axis 1")
        for port in ("input_lengths", "target_lengths"):
            checks.of_dtype(context, INTEGERS, port)
            checks.of_shape(context, port, batch, "give one length for each sample; log_probs has its batch on axis 1")
        return self.reduced(batch, dtype)

    def format_obstacle(self, format_name: str, inputs: Mapping[str, TensorType]) -> str | None:
        return "has inner sizes that depend on the lengths' values" if format_name in ("pt2", "onnx") else None


class AdaptiveLogSoftmaxWithLoss(Builtin):
    """A softmax that spends less on rare classes. `output` is each target's log-probability, and `log_prob` has all.

    `target` may be left unwired where `log_prob` is read.
    """

    input_ports = (Port("input"), Port("target", optional=True))
    output_ports = ("output", "loss", "log_prob")

    in_features: Count | None = None
    n_classes: Count
    cutoffs: Annotated[tuple[int, ...], params.listed(params.integer(1), most=params.MAX_PARTS)]
    div_value: Positive = 4.0
    head_bias: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        if not self.cutoffs or any(low >= high for low, high in self._ranges()):
            reason = f"which should rise, and stay below its n_classes {self.n_classes}"
            yield self.refuse("cutoffs", reason, "each is the first class of a cluster")

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return pairwise((*self.cutoffs, self.n_classes))

    def _cluster_widths(self, features: int) -> list[int]:
        if abs(math.log2(self.div_value)) * len(self.cutoffs) > 62 or features < self.div_value ** len(self.cutoffs):
            reason = f"which leaves its last cluster no usable share of {features} features"
            raise self.refuse("div_value", reason, "bring it nearer to 1, or use fewer cutoffs")
        return [int(features // self.div_value ** (index + 1)) for index in range(len(self.cutoffs))]

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.like_weights(context)
        *samples, width = checks.of_rank(context, "N, features", "features").shape
        features = context.size_param("in_features", self.in_features, width, "input features")
        matrices = [math.prod(w.shape) for w in self.but(in_features=features).weights() if len(w.shape) == 2]
        outputs = {}
        if "target" in context.inputs or "log_prob" not in context.wanted:
            checks.present(context, "target", "wire the class indices, or read only log_prob")
            checks.of_dtype(context, (DType.INT64,), "target")
            checks.of_shape(context, "target", tuple(samples), "give one class index for each sample")
            outputs = {"output": TensorType(tuple(samples), context.dtype), "loss": TensorType((), context.dtype)}
        if "log_prob" in context.wanted:
            outputs["log_prob"] = TensorType((*samples, self.n_classes), context.dtype)
        # With targets, the work in the clusters depends on the data, and only the head's is counted.
        context.count_macs(*samples, matrices[0] * ("loss" in outputs) + sum(matrices) * ("log_prob" in outputs))
        return outputs

    def weights(self) -> Iterator[Weight]:
        features = known(self.in_features)
        yield from dense_weights(features, self.cutoffs[0] + len(self.cutoffs), bias=self.head_bias, prefix="head.")
        for index, (width, (low, high)) in enumerate(zip(self._cluster_widths(features), self._ranges(), strict=True)):
            yield from dense_weights(features, width, bias=False, prefix=f"tail.{index}.0.")
            yield from dense_weights(width, high - low, bias=False, prefix=f"tail.{index}.1.")

    def constructor(self, dtype: DType) -> Expr | None:
        return code.call(_ADAPTIVE_SOFTMAX, (), self.keywords())

    def call(self, call: Call) -> Expr:
        scored = code.call(call.module, list(call.inputs.values()))
        if "log_prob" not in call.wanted:
            return scored
        everything = code.expr("module.log_prob(x)", module=call.module, x=call.inputs["input"])
        return code.expr("(*pair, last)", pair=scored, last=everything) if "target" in call.inputs else everything
