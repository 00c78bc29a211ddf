"""Draws of embeddings, recurrent layers and attention."""

import math

from tests.catalog.case import Case
from tests.catalog.draws.dice import BOTH, draws, sized


@draws("Embedding(Bag)?")
def embedding(name, dice):
    params = {"num_embeddings": dice.int(1, 6), "embedding_dim": dice.int(1, 4)}
    params |= dice.some(padding_idx=(0, -1, 2), max_norm=1.5, norm_type=1, scale_grad_by_freq=BOTH, sparse=BOTH)
    shapes, dtypes = {"input": dice.shape(0, 3)}, {"input": dice.pick("int64", "int32")}
    if name == "EmbeddingBag":
        params |= dice.some(mode=("sum", "mean", "max"), include_last_offset=True)
        shapes = {"input": dice.shape(2)}
        if dice.chance(40):
            shapes, dtypes["offsets"] = {"input": [dice.int(4, 9)], "offsets": dice.shape(1)}, "int64"
        if dice.chance(25):
            shapes["per_sample_weights"], params["mode"] = shapes["input"], "sum"
    return Case(name, params, shapes, dtypes)


def sequence(batch, length, width, params):
    return [*batch, length, width] if params.get("batch_first") else [length, *batch, width]


@draws("(RNN|GRU|LSTM)(Cell)?")
def recurrent(name, dice):
    batch, (length, width, hidden) = dice.batch(), dice.shape(3)
    params = {"hidden_size": hidden} | dice.some(bias=BOTH)
    params |= dice.some(nonlinearity=("relu", "tanh")) if name.startswith("RNN") else {}
    states = "hc" if name.startswith("LSTM") else "h"
    if name.endswith("Cell"):
        shapes, depth, results = {"input": [*batch, width]}, [], [f"{state}_1" for state in states]
    else:
        params |= dice.some(num_layers=(2, 3), batch_first=True, dropout=0.25, bidirectional=True)
        params |= dice.some(proj_size=(1, 2)) if name == "LSTM" else {}
        shapes, results = {"input": sequence(batch, length, width, params)}, ["output", *(f"{s}_n" for s in states)]
        depth = [params.get("num_layers", 1) * (1 + params.get("bidirectional", 0))]
    if dice.chance(40):
        widths = {"h": params.get("proj_size", hidden), "c": hidden}
        shapes |= {f"{state}_0": [*depth, *batch, widths[state]] for state in states}
    dtypes = {"lengths": dice.pick("int64", "int32")} if batch and depth and dice.chance(40) else {}
    shapes |= dict.fromkeys(dtypes, batch)
    return sized(name, dice, {"input_size": width}, params, shapes, dtypes=dtypes, reads=dice.subset(*results))


def masks(dice, batch, heads, uses):
    """Some of the masks, given each use of attention as its two ports and its numbers of queries and keys."""
    shapes = {}
    for mask, padding, queries, keys in uses:
        if dice.chance(25):
            shapes[mask] = [math.prod(batch) * heads, queries, keys] if dice.chance(40) else [queries, keys]
        if dice.chance(25):
            shapes[padding] = [*batch, keys]
    return shapes, dict.fromkeys(shapes, "bool") if dice.chance(60) else {}


@draws("MultiheadAttention")
def attention(name, dice):
    batch, heads, (queries, keys) = dice.batch(), dice.int(1, 3), dice.shape(2)
    width = heads * dice.int(1, 3)
    params = {"num_heads": heads} | dice.some(bias=False, add_bias_kv=True, add_zero_attn=True, batch_first=True)
    params |= dice.some(dropout=0.25, is_causal=True, average_attn_weights=False)
    sizes, shapes = {"embed_dim": width}, {"query": sequence(batch, queries, width, params)}
    wired = dice.subset("key", "value")
    if len(wired) == 2:
        sizes |= dice.some(kdim=(3, width), vdim=5)
    shapes |= {port: sequence(batch, keys, sizes.get(f"{port[0]}dim", width), params) for port in wired}
    more, dtypes = masks(dice, batch, heads, [("attn_mask", "key_padding_mask", queries, keys if wired else queries)])
    reads = dice.subset("attn_output", "attn_output_weights")
    return sized(name, dice, sizes, params, shapes | more, dtypes=dtypes, reads=reads)


@draws("Transformer((En|De)coder(Layer)?)?")
def transformer(name, dice):
    batch, heads, (source, target) = dice.batch(), dice.int(1, 3), dice.shape(2)
    width = heads * dice.int(2, 3)
    params = {"nhead": heads, "dim_feedforward": dice.int(1, 9)}
    params |= dice.some(dropout=(0, 0.25), activation=("gelu", "relu"), layer_norm_eps=1e-3)
    params |= dice.some(batch_first=True, norm_first=True, bias=False)
    lengths, uses = {}, []
    if "Decoder" not in name:
        lengths["src"] = source
        uses.append(("mask" if name == "TransformerEncoder" else "src_mask", "src_key_padding_mask", source, source))
        params |= dice.some(**{"src_is_causal" if name == "Transformer" else "is_causal": True})
    if "Encoder" not in name:
        lengths |= {"tgt": target} | ({"memory": source} if "Decoder" in name else {})
        uses.append(("tgt_mask", "tgt_key_padding_mask", target, target))
        uses.append(("memory_mask", "memory_key_padding_mask", target, source))
        params |= dice.some(tgt_is_causal=True, memory_is_causal=True)
    if name == "Transformer":
        params |= {"num_encoder_layers": dice.int(1, 2), "num_decoder_layers": dice.int(1, 2)}
    elif not name.endswith("Layer"):
        params |= {"num_layers": dice.int(1, 2)} | dice.some(norm=True)
    more, dtypes = masks(dice, batch, heads, uses)
    shapes = {port: sequence(batch, length, width, params) for port, length in lengths.items()}
    return sized(name, dice, {"d_model": width}, params, shapes | more, dtypes=dtypes)
