modelkiln: 1
name: sparse_moe
doc: >-
  A decoder whose feed-forwards are dropless mixtures of experts: a token pays for its top_k experts only.
  It has the keys of transformers' Mixtral, and a load-balancing loss that is 1 when routing is even.
params:
  vocab: 256
  width: 64
  hidden: {type: int, default: $(2 * width), doc: Of one expert.}
  depth: 2
  heads: 4
  max_seq_len: 1024
  n_experts: 8
  top_k: 2
  eps: 1e-5
  attention: {role: attention, default: causal_self_attention}
inputs:
  tokens: {shape: [B, T], dtype: int64}
nodes:
  - {id: model, type: Decoder}
  - {id: lm_head, type: Linear, params: {out_features: $vocab, bias: false}}
outputs:
  logits: {value: lm_head, shape: [B, T, $vocab]}
  balance_loss: {value: model.imbalance, shape: []}
init:
  model.embed_tokens.weight: {name: normal, std: 0.02}
tensor_parallel: {model.embed_tokens: rows, lm_head: gathered_columns}
blocks:
  Decoder:
    nodes:
      - {id: embed_tokens, type: Embedding, params: {num_embeddings: $vocab, embedding_dim: $width}}
      - {id: layers, type: Layer, repeat: $depth}
      - {id: norm, type: RMSNorm, params: {eps: $eps}}
      - {id: balance, expr: "sum(layers[:].imbalance) / depth"}
    outputs: {y: norm, imbalance: balance}
  Layer:
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: {eps: $eps}}
      - {id: self_attn, type: $attention, params: {n_heads: $heads, max_seq_len: $max_seq_len}}
      - {id: h, expr: x + self_attn}
      - {id: post_attention_layernorm, type: RMSNorm, params: {eps: $eps}}
      - {id: mlp, type: sparse_swiglu, params: {hidden_dim: $hidden, n_experts: $n_experts, top_k: $top_k}}
      - {id: result, expr: h + mlp}
      - {id: shares, expr: "softmax(float(mlp.router_logits), -1)"}
      - {id: chosen, expr: "scatter(zeros_like(shares), -1, topk(shares, top_k)[1], 1)"}
      - {id: load, expr: "n_experts / top_k * sum(mean(chosen, [0, 1]) * mean(shares, [0, 1]))"}
    outputs: {y: result, imbalance: load}
