"""Losses that compare samples with each other."""

from collections.abc import Mapping

from modelkiln_service.catalog.component import InferContext, Port
from modelkiln_service.catalog.loss import INTEGERS, Loss
from modelkiln_service.catalog.params import Flag, Positive, Real
from modelkiln_service.shapes import Shape, TensorType, checks

_PAIR_AND_TARGET = (Port("input1"), Port("input2"), Port("target"))


def _broadcast_in_one_rank(context: InferContext, first: str, *others: str) -> Shape:
    rank = context.inputs[first].rank
    for port in others:
        if context.inputs[port].rank != rank:
            hint = f"it must have as many axes as {context.producer(first)}"
            raise context.mismatch(port, f"{rank} axes", expected=rank, hint=hint)
    return checks.broadcast(context, first, *others)


class MarginRankingLoss(Loss):
    """The shortfall from `margin` of `input1 - input2`, with the sign of the target."""

    input_ports = _PAIR_AND_TARGET
    function = "F.margin_ranking_loss"

    margin: Real = 0.0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return self.reduced(_broadcast_in_one_rank(context, *context.inputs), self.result_dtype(context))


class CosineEmbeddingLoss(Loss):
    """Pulls vectors together where the target is 1, and their cosine below `margin` where it is -1."""

    input_ports = _PAIR_AND_TARGET
    function = "F.cosine_embedding_loss"
    target_dtypes = INTEGERS

    margin: Real = 0.0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = checks.of_rank(context, "N, D", "D", port="input1").shape
        checks.of_dtype(context, (context.inputs["input1"].dtype,), "input2")
        checks.of_shape(context, "input2", shape, "the inputs are pairs of vectors")
        checks.of_shape(context, "target", shape[:-1], "give a 1 or -1 for each pair")
        return self.reduced(shape[:-1], self.result_dtype(context))


class TripletMarginLoss(Loss):
    """The shortfall from `margin` of how much nearer the anchor is to the positive than to the negative."""

    input_ports = (Port("anchor"), Port("positive"), Port("negative"))
    function = "F.triplet_margin_loss"

    margin: Positive = 1.0
    p: Real = 2.0
    eps: Real = 1e-6
    swap: Flag = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = _broadcast_in_one_rank(context, *context.inputs)
        checks.has_norm(context, self.p, shape)
        return self.reduced(shape[:-1], self.result_dtype(context))
