"""Hugging Face folders as transformers lays them out, written with safetensors alone."""

import json

import torch
from safetensors.torch import load_file, save_file

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def llama_tensors(config=CONFIG, dtype=torch.float32, seed=0):
    vocab, width, hidden = (config[f"{name}_size"] for name in ("vocab", "hidden", "intermediate"))
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"model.embed_tokens": (vocab, width)}
    shapes |= {
        f"model.layers.{n}.{key}": shape for n in range(config["num_hidden_layers"]) for key, shape in layer.items()
    }
    shapes |= {"model.norm": (width,), "lm_head": (vocab, width)}
    generator = torch.Generator().manual_seed(seed)
    return {f"{key}.weight": torch.randn(shape, generator=generator).to(dtype) for key, shape in shapes.items()}


def write_folder(folder, tensors, config=CONFIG):
    """In three shards, each of consecutive keys."""
    folder.mkdir(exist_ok=True)
    places = {key: SHARDS[number * len(SHARDS) // len(tensors)] for number, key in enumerate(tensors)}
    for name in SHARDS:
        save_file({key: tensors[key] for key in places if places[key] == name}, folder / name, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_folder(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    return {key: load_file(folder / name)[key] for key, name in places.items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
