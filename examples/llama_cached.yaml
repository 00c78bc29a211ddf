# examples/llama.yaml with a key/value cache, for generation. It has the same keys and weights.
# `past` holds the keys and values of the tokens so far, and is None or empty at the first step. `new` holds those of
# this call's tokens: the caller appends it to `past`, on axis 4. See examples/generate.py.
modelkiln: 1
name: llama_cached
params:
  vocab: 49152
  width: 576
  hidden: 1536
  depth: 30
  heads: 9
  kv_heads: 3
  head_dim: $(width // heads)
  theta: 100000.0
  rope_scaling: {type: dict, optional: true}
  window: {type: int, optional: true}
  eps: 1e-5
inputs:
  tokens: {shape: [B, T], dtype: int64}
  past: {shape: [$depth, 2, B, $kv_heads, P, $head_dim], optional: true}
blocks:
  Attention:
    inputs: {x: {shape: [B, T, D]}, cos: {}, sin: {}, past: {optional: true}}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(heads * head_dim), bias: false}}
      - {id: k_proj, type: Linear, inputs: x, params: {out_features: $(kv_heads * head_dim), bias: false}}
      - {id: v_proj, type: Linear, inputs: x, params: {out_features: $(kv_heads * head_dim), bias: false}}
      - {id: q, expr: "rope(transpose(unflatten(q_proj, -1, [-1, head_dim]), 1, 2), cos, sin)"}
      - {id: k, expr: "rope(transpose(unflatten(k_proj, -1, [-1, head_dim]), 1, 2), cos, sin)"}
      - {id: v, expr: "transpose(unflatten(v_proj, -1, [-1, head_dim]), 1, 2)"}
      - id: attended
        expr: >-
          attention(q, k, v, is_causal=True, window=window,
          past_key=None if past is None else past[0], past_value=None if past is None else past[1])
      - expr: flatten(transpose(attended, 1, 2), 2)
      - {id: o_proj, type: Linear, params: {out_features: $D, bias: false}}
      - {id: new, expr: "stack([k, v])"}
    outputs: {y: o_proj, new: new}
  GatedMLP:
    tensor_parallel: {gate_proj: columns, up_proj: columns, down_proj: rows}
    nodes:
      - {id: gate_proj, type: Linear, inputs: x, params: {out_features: $hidden, bias: false}}
      - {id: up_proj, type: Linear, inputs: x, params: {out_features: $hidden, bias: false}}
      - expr: silu(gate_proj) * up_proj
      - {id: down_proj, type: Linear, params: {out_features: $width, bias: false}}
  Layer:
    params: {layer_idx: 0}
    inputs: {x: {}, cos: {}, sin: {}, past: {optional: true}}
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: {eps: $eps}}
      - {id: own_past, expr: "None if past is None else past[layer_idx]"}
      - {id: self_attn, type: Attention, inputs: [input_layernorm, cos, sin, own_past]}
      - {id: h, expr: x + self_attn}
      - {id: post_attention_layernorm, type: RMSNorm, params: {eps: $eps}}
      - {id: mlp, type: GatedMLP}
      - {id: y, expr: h + mlp}
    outputs: {y: y, new: self_attn.new}
  Decoder:
    inputs: {tokens: {shape: [B, T]}, past: {shape: [_, 2, B, _, P, _], optional: true}}
    nodes:
      - {id: embed_tokens, type: Embedding, params: {num_embeddings: $vocab, embedding_dim: $width}, init: {weight: {name: normal, std: 0.02}}}
      - {id: rotary, expr: "rope_tables(arange(T) + (0 if past is None else P), head_dim, theta, rope_scaling)"}
      - {id: layers, type: Layer, repeat: $depth, inputs: [embed_tokens, rotary.cos, rotary.sin, past], params: {layer_idx: $index}}
      - {id: norm, type: RMSNorm, params: {eps: $eps}}
      - {id: new, expr: "stack(layers[:].new)"}
    outputs: {y: norm, new: new}
nodes:
  - {id: model, type: Decoder, inputs: [tokens, past]}
  - {id: lm_head, type: Linear, params: {out_features: $vocab, bias: false}, tie: {weight: model.embed_tokens.weight}}
outputs: {logits: lm_head, new: model.new}
# Attention stays whole, since the cache is an input and an output.
tensor_parallel: {model.embed_tokens: rows, lm_head: gathered_columns}
