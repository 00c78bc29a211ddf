"""What a captured spec looks like: short, with a block for each class, and with what a person would have written."""

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F

import modelkiln
from modelkiln.requests import Document
from modelkiln_service.spec.writing import write_spec
from tests.capture.round_trip import analysed_with_report
from tests.support import built, module_of

pytestmark = pytest.mark.integration

TOKENS = {"input_ids": {"shape": ["B", "T"], "dtype": "int64"}}


def as_yaml(model, inputs):
    analysed, report = analysed_with_report(modelkiln.capture(model, inputs))
    assert report.valid, report.errors
    return write_spec(analysed.spec, "yaml").content.decode()


def with_weights_of(model, text):
    module = module_of(analysed_with_report(Document(text))[0].plan)
    module.load_state_dict(model.state_dict())
    return module


def test_a_llama_of_30_layers_is_a_page():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=30, **sizes)
    text = as_yaml(lambda: transformers.LlamaForCausalLM(config), TOKENS)
    spec = yaml.safe_load(text)
    assert text.count("\n") < 100
    assert "require" not in spec
    assert [node["repeat"] for node in spec["blocks"]["LlamaModel"]["nodes"] if "repeat" in node] == [30]
    assert "is_causal=True" in text

    model = transformers.LlamaForCausalLM(config)
    for tokens in (torch.randint(20, (1, 1)), torch.randint(20, (3, 17))):
        torch.testing.assert_close(with_weights_of(model, text)(tokens), model(tokens).logits)

    # Rounded frequencies would turn a late position by a wrong angle.
    half = built(text, dtype="bfloat16")
    assert half.model.rotary_emb.inv_freq.dtype == torch.float32
    assert half(tokens).dtype == torch.bfloat16


MASKS = {
    "causal": (lambda at: at[None, :] <= at[:, None], True),
    "causal, the other way round": (lambda at: at.unsqueeze(1) >= at.view(1, -1), True),
    "of later keys": (lambda at: at[None, :] >= at[:, None], False),
    "one key ahead": (lambda at: at[None, :] <= at[:, None] + 1, False),
    "of reversed positions": (lambda at: at.flip(0)[None, :] <= at[:, None], False),
}


@pytest.mark.parametrize(("mask_of", "is_causal"), MASKS.values(), ids=MASKS)
def test_only_a_causal_mask_becomes_a_flag(mask_of, is_causal):
    class Attend(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, mask_of(torch.arange(x.shape[2])))

    text, x = as_yaml(Attend(), {"x": ["B", 2, "T", 4]}), torch.randn(1, 2, 5, 4)
    assert ("is_causal" in text) == is_causal
    torch.testing.assert_close(built(text)(x), Attend()(x))


def test_numbers_that_differ_between_copies_are_params():
    class Scaled(nn.Module):
        def __init__(self, dilation, gain):
            super().__init__()
            self.conv, self.gain = nn.Conv1d(4, 4, 3, padding=dilation, dilation=dilation), gain

        def forward(self, x, skip):
            y = self.gain * self.conv(x)
            return x + y, skip + y

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Scaled(index + 1, gain) for index, gain in enumerate([0.5, -2.0, 0.25]))

        def forward(self, x):
            skip = torch.zeros_like(x)
            for layer in self.layers:
                x, skip = layer(x, skip)
            return x, skip

    model, x = Stack(), torch.randn(1, 4, 9)
    text = as_yaml(model, {"x": ["B", 4, "T"]})
    spec = yaml.safe_load(text)
    assert list(spec["blocks"]) == ["Scaled"]
    assert spec["params"] == {"gain": [0.5, -2.0, 0.25]}
    assert spec["nodes"][-1]["params"] == {"dilation": "$(index + 1)", "gain": "$(gain[index])"}
    torch.testing.assert_close(with_weights_of(model, text)(x), model(x))
