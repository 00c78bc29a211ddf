"""Architectures that are none of our families, captured with no plugin, match in outputs and gradients."""

import pytest

from tests.capture.architectures import from_transformers
from tests.capture.round_trip import CAPTURED, round_trip

TEXT = """albert bart bloom codegen ctrl deberta-v2 deepseek_v2 electra doge esm falcon fnet gpt_neo gptj lfm2
    llama4_text longt5 minimax mbart mpnet mpt nystromformer opt pegasus_x roformer umt5 tapas xglm xlm xlnet"""
VISION = """beit convnextv2 dinov2_with_registers dpt focalnet glpn hiera mobilenet_v2 poolformer pvt_v2
    sam_vision_model swiftformer videomae vit_mae vitdet yolos"""


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*TEXT.split(), *VISION.split()])
def test_it_matches_at_other_sizes(name):
    found = round_trip(from_transformers(name))
    assert (found.outcome, found.details) == (CAPTURED, [])
    assert [note for note in found.notes if "where the original fails" not in note] == []
    assert found.sizes[0]["B"] == 1 and found.sizes[1]["B"] == 3
