# A diffusion transformer: adaptive layer norm, and patches in and out.
modelkiln: 1
params: {width: 16, heads: 2, patch: 2, depth: 2, classes: 10}
inputs:
  x: {shape: [B, 4, H, W]}
  t: {shape: [B]}
  y: {shape: [B], dtype: int64}
blocks:
  DiTBlock:
    inputs: {x: {shape: [B, N, D]}, c: {shape: [B, D]}}
    nodes:
      - {type: SiLU, inputs: c}
      - {id: ada, type: Linear, params: {out_features: $(6 * D)}}
      - id: mod
        expr: chunk(unsqueeze(ada, 1), 6, dim=-1)
      - {id: norm1, type: LayerNorm, inputs: x, params: {elementwise_affine: false, eps: 1e-6}}
      - expr: norm1 * (1 + mod[1]) + mod[0]
      - {id: qkv, type: Linear, params: {out_features: $(3 * D)}}
      - id: parts
        expr: permute(reshape(qkv, [B, N, 3, heads, D // heads]), [2, 0, 3, 1, 4])
      - expr: reshape(transpose(scaled_dot_product_attention(parts[0], parts[1], parts[2]), 1, 2), [B, N, D])
      - {id: proj, type: Linear, params: {out_features: $D}}
      - expr: x + mod[2] * proj
nodes:
  - {id: embed, type: Conv2d, inputs: x, params: {out_channels: $width, kernel_size: $patch, stride: $patch}}
  - id: tokens
    expr: transpose(flatten(embed, 2), 1, 2)
  - id: args
    expr: t[:, None] * exp(-log(10000) * arange(8) / 8)[None]
  - expr: cat([cos(args), sin(args)], dim=-1)
  - {id: t_mlp, type: Linear, params: {out_features: $width}}
  - {id: y_embed, type: Embedding, inputs: y, params: {num_embeddings: $(classes + 1), embedding_dim: $width}}
  - {id: c, expr: t_mlp + y_embed}
  - {id: blocks, type: DiTBlock, repeat: $depth, inputs: [tokens, c]}
  - {id: final, type: Linear, params: {out_features: $(patch * patch * 4)}}
  - expr: reshape(einsum("nhwpqc->nchpwq", reshape(final, [B, H // patch, W // patch, patch, patch, 4])), [B, 4, H, W])
