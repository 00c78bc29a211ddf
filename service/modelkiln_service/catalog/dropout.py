"""Dropout, which acts in training and hands its input on in evaluation."""

from collections.abc import Mapping

from modelkiln_service.catalog.builtin import InPlace, variants
from modelkiln_service.catalog.component import InferContext
from modelkiln_service.catalog.params import Probability
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import TensorType, checks, format_shape


class _Dropout(InPlace):
    is_random = True

    p: Probability = 0.5

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": checks.of_dtype(context, checks.FLOATING if 0 < self.p < 1 else checks.ANY)}


class _ChannelDropout(_Dropout):
    """Zeroes whole channels at random, and scales the rest up."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = context.inputs["input"]
        if self.axes == 1:
            checks.spatial(context, 1)
        elif 0 < self.p < 1 and tensor.rank < (1 if self.axes == 3 else 2):
            checks.of_rank(context, "N, C, ...")
        elif self.axes and tensor.rank not in (4, self.axes + 2):
            message = f"is for [N, C, {checks.spatial_form(self.axes)}], and gets {format_shape(tensor.shape)}"
            hint = "torch deprecates this: use Dropout, or the form for these axes"
            context.warnings.append(Problem(Code.SUSPICIOUS_SHAPE, message, hint, port="input"))
        return super().infer(context)


class Dropout(_Dropout):
    """Zeroes values at random, and scales the rest up."""


Dropout1d, Dropout2d, Dropout3d = variants(_ChannelDropout, name="Dropout")


class AlphaDropout(_Dropout):
    """Dropout that keeps the mean and variance, for use with SELU."""


class FeatureAlphaDropout(_ChannelDropout):
    """AlphaDropout of whole channels."""
