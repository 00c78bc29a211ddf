"""Decompositions, applied during capture, of functions that ONNX lacks or that torch translates wrongly."""

from modelkiln_service.backends.export.adaptive_pooling import POOLS_BY_AXIS
from modelkiln_service.backends.export.decompositions import DECOMPOSITIONS, Decompositions
from modelkiln_service.backends.onnx.decompositions import axes, layers, maths, operands, ordering, recurrences, spectra

ONNX_DECOMPOSITIONS: Decompositions = {
    **DECOMPOSITIONS,
    **spectra.DECOMPOSITIONS,
    **recurrences.DECOMPOSITIONS,
    **ordering.DECOMPOSITIONS,
    **maths.DECOMPOSITIONS,
    **axes.DECOMPOSITIONS,
    **operands.DECOMPOSITIONS,
    **layers.DECOMPOSITIONS,
    **POOLS_BY_AXIS,
}
