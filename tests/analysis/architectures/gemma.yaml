# Soft-capped attention, with a sliding window in every other layer.
modelkiln: 1
params: {width: 16, heads: 4, kv: 2, cap: 50.0, window: 3}
inputs: {tokens: {shape: [B, T], dtype: int64}}
blocks:
  Norm:
    inputs: {x: {shape: [..., D]}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$D]}}
      - {id: f, expr: "to(x, float32)"}
      - expr: type_as(f * rsqrt(mean(pow(f, 2), -1, keepdim=True) + 1e-6) * (1.0 + float(weight)), x)
  Layer:
    params: {sliding: {type: int, optional: true}}
    inputs: {x: {shape: [B, T, D]}}
    nodes:
      - {id: n, type: Norm}
      - {id: q, type: Linear, params: {out_features: $D}}
      - {id: kv_proj, type: Linear, inputs: n, params: {out_features: $(2 * kv * D // heads)}}
      - id: qh
        expr: rope(transpose(view(q, B, T, heads, -1), 1, 2), 10000)
      - id: kvh
        expr: repeat_interleave(permute(view(kv_proj, B, T, 2, kv, -1), 2, 0, 3, 1, 4), heads // kv, dim=2)
      - id: s
        expr: cap * tanh(qh @ transpose(rope(kvh[0], 10000), -1, -2) / sqrt(D / heads) / cap)
      - id: gap
        expr: arange(T)[:, None] - arange(T)[None, :]
      - id: ok
        expr: gap >= 0 if sliding is None else (gap >= 0) & (gap < sliding)
      - id: w
        expr: type_as(softmax(masked_fill(s, ~ok, float("-inf")), dim=-1, dtype=float32), x)
      - expr: x + reshape(transpose(w @ kvh[1], 1, 2), [B, T, D])
nodes:
  - {id: embed, type: Embedding, params: {num_embeddings: 20, embedding_dim: $width}}
  - expr: embed * width ** 0.5
  - {id: layers, type: Layer, repeat: 2, params: {sliding: $(window if index % 2 == 0 else None)}}
  - {id: head, type: Linear, params: {out_features: 20, bias: false}, tie: {weight: embed.weight}}
  - expr: 30 * tanh(head / 30)
