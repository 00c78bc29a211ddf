modelkiln: 1
name: moe
doc: >-
  A decoder whose feed-forwards are mixtures of experts, with a load-balancing loss that is 1 when routing is even.
  Every expert runs on every token, and the top_k results are kept: the outputs are sparse routing's, and the cost is not.
params:
  vocab: 256
  width: 64
  hidden: {type: int, default: $(2 * width)}
  depth: 2
  heads: 4
  max_seq_len: 1024
  n_experts: 4
  top_k: 2
  attention: {role: attention, default: causal_self_attention}
  expert: {role: feedforward, default: swiglu}
  norm: {role: norm, default: rmsnorm, optional: true}
inputs:
  tokens: {shape: [B, T], dtype: int64}
nodes:
  - {id: embed, type: Embedding, params: {num_embeddings: $vocab, embedding_dim: $width}}
  - {id: layers, type: Layer, repeat: $depth}
  - {id: final_norm, type: $norm}
  - {id: head, type: Linear, params: {out_features: $vocab, bias: false}}
  - {id: balance, expr: layers.imbalance / depth}
outputs:
  logits: {value: head, shape: [B, T, $vocab]}
  balance_loss: {value: balance, shape: []}
init:
  embed.weight: {name: normal, std: 0.02}
tensor_parallel: {embed: rows, head: gathered_columns}
blocks:
  Layer:
    inputs:
      x: {shape: [B, T, $width]}
      imbalance: {shape: [], optional: true}
    nodes:
      - {id: norm1, type: $norm, inputs: x}
      - {id: attend, type: $attention, params: {n_heads: $heads, max_seq_len: $max_seq_len}}
      - {id: h, expr: x + attend}
      - {id: norm2, type: $norm}
      - {id: mixture, type: Mixture}
      - {id: result, expr: h + mixture}
      - {id: total, expr: mixture.imbalance if imbalance is None else imbalance + mixture.imbalance}
    outputs: {y: result, imbalance: total}
  Mixture:
    nodes:
      - {id: router, type: Linear, params: {out_features: $n_experts, bias: false}}
      - id: chosen
        expr: scatter(zeros_like(router), -1, topk(router, top_k)[1], 1)
      - id: gates
        expr: softmax(masked_fill(router, chosen == 0, -inf), -1)
      - {id: experts, type: $expert, inputs: x, repeat: $n_experts, chain: false, params: {hidden_dim: $hidden}}
      - id: mixed
        expr: sum(stack(experts[:], -2) * gates[..., None], -2)
      - id: load
        expr: n_experts / top_k * sum(mean(chosen, [0, 1]) * mean(softmax(router, -1), [0, 1]))
    outputs: {y: mixed, imbalance: load}
