"""Folders in block-scaled FP8 and in MXFP4, as DeepSeek, Qwen and OpenAI lay them out."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.families.sparse_configs import drawn
from tests.families.support import perturbed, reference, stored_tensors

pytestmark = pytest.mark.integration

# No power of two, and no divisor of most sizes: only the config can tell it, and the last blocks are partial.
BLOCK = (5, 6)


def fp8(key, weight, generator):
    """The tensors that stand for a weight, and their value."""
    if "proj" not in key or weight.ndim != 2:
        return {key: weight}, weight
    values = (torch.randn(weight.shape, generator=generator) * 50).to(torch.float8_e4m3fn)
    grid = [-(-size // block) for size, block in zip(weight.shape, BLOCK, strict=True)]
    scales = torch.rand(grid, generator=generator) / 200
    spread = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
    return {key: values, f"{key}_scale_inv": scales}, values.float() * spread


def mxfp4(key, weight, generator):
    if not key.endswith("_proj"):
        return {key: weight}, weight
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
    value = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, value.contiguous()


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("config", "quantise", "quantization_config"),
    [
        (drawn("deepseek_v3"), fp8, FP8),
        (drawn("qwen3_moe", decoder_sparse_step=1), fp8, FP8),
        (drawn("mixtral"), fp8, FP8),
        (drawn("gpt_oss", hidden_size=64, intermediate_size=32), mxfp4, {"quant_method": "mxfp4"}),
    ],
    ids=["deepseek_v3", "qwen3_moe", "mixtral", "gpt_oss"],
)
def test_a_quantised_folder_is_dequantised(kiln, config, quantise, quantization_config, dtype, tmp_path):
    plain, packed, written = (tmp_path / name for name in ("plain", "packed", "written"))
    model, generator = perturbed(reference(config)), torch.Generator().manual_seed(0)
    model.save_pretrained(plain)
    pairs = {key: quantise(key, each, generator) for key, each in sorted(stored_tensors(plain).items())}
    save_file({key: value for key, (_, value) in pairs.items()}, plain / "model.safetensors")
    expected = type(model).from_pretrained(plain, dtype=dtype).state_dict()

    # Every other tensor goes to each shard, which parts the values from their scales.
    packed.mkdir()
    tensors = [item for stored, _ in pairs.values() for item in stored.items()]
    assert len(tensors) > len(pairs)
    shards = {f"model-0000{number + 1}-of-00002.safetensors": dict(tensors[number::2]) for number in range(2)}
    for name, shard in shards.items():
        save_file(shard, packed / name)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (packed / "model.safetensors.index.json").write_text(json.dumps(index))
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))

    torch.testing.assert_close(kiln.load(packed, dtype=dtype).state_dict(), expected, rtol=0, atol=0)
    kiln.compile(packed, ["huggingface"], dtype=dtype, output=written)
    assert "quantization_config" not in json.loads((written / "config.json").read_text())
    torch.testing.assert_close(type(model).from_pretrained(written).state_dict(), expected, rtol=0, atol=0)
