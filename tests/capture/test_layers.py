"""Each of torch's layers, in a user's module, comes out as the catalog's. Where it cannot, its inner steps do."""

import os
from itertools import islice

import pytest
import torch
from torch import nn

from modelkiln_service.catalog import LAYERS
from tests.capture.support import assert_same, captured
from tests.catalog.examples import examples
from tests.catalog.judge import Judge

pytestmark = pytest.mark.integration

CASES = max(1, int(os.environ.get("MODELKILN_TEST_CASES", "10")) // 10)
NO_LAYERS = ("Parameter", "Buffer", "Identity", "AdaptiveLogSoftmaxWithLoss")


class Holder(nn.Module):
    """Calls `layer` as `call` says, with tensors by name."""

    def __init__(self, layer, call=lambda layer, **inputs: layer(*inputs.values())):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *args, **inputs):
        return self.call(self.layer, **(inputs or dict(zip(self.names, args, strict=True))))


class Drawn(Judge):
    def forward(self, *args, **inputs):
        return super().forward(inputs or dict(zip(self.case.shapes, args, strict=True)))


def is_torchs_own_call(case):
    """The catalog also takes lengths and the like, for which a user calls other functions around the layer."""
    ours = {"lengths", "output_size", "log_prob"} & {*case.shapes, *case.reads}
    return not ours and case.params.get("weight") is None and case.params.get("pos_weight") is None


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", [name for name in LAYERS if hasattr(nn, name) and name not in NO_LAYERS])
def test_a_drawn_use_of_each_layer_is_that_layer(name):
    for case in islice(filter(is_torchs_own_call, examples(name)), CASES):
        print(case)
        model, tensors = Drawn(case), case.tensors()
        with torch.no_grad():
            model.eval()(**tensors)  # A lazy layer gets its weights.
        inputs = {port: {"shape": shape, "dtype": case.dtype_of(port)} for port, shape in case.shapes.items()}
        result = captured(model, inputs)
        assert [each for each in result.types if each != "Buffer"] == [name.removeprefix("Lazy")], result.text
        assert_same(model, result.text, tensors)
