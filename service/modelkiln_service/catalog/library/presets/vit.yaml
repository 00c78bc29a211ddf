modelkiln: 1
name: vit
doc: A vision transformer. The defaults are ViT-Ti/16; width=768 and heads=12 give ViT-B/16.
params:
  image_size: 224
  patch_size: 16
  channels: 3
  width: 192
  hidden: {type: int, default: $(4 * width)}
  depth: 12
  heads: 3
  classes: 1000
  eps: 1e-6
inputs:
  image: {shape: [B, $channels, $image_size, $image_size]}
nodes:
  - {id: patch_embed, type: Patches, expect: [B, P, $width]}
  - {id: cls_token, type: Parameter, params: {shape: [1, 1, $width]}}
  - {id: pos_embed, type: Parameter, params: {shape: [1, $(P + 1), $width]}, init: {name: normal, std: 0.02}}
  - id: tokens
    expr: cat([expand(cls_token, [B, -1, -1]), patch_embed], 1) + pos_embed
  - {id: blocks, type: Layer, repeat: $depth}
  - {id: norm, type: LayerNorm, params: {eps: $eps}}
  - id: summary
    expr: norm[:, 0]
  - {id: head, type: Linear, params: {out_features: $classes}}
outputs:
  logits: {value: head, shape: [B, $classes]}
init:
  "@Linear.weight": {name: truncated_normal, std: 0.02, a: -0.04, b: 0.04}
  "@Linear.bias": zeros
blocks:
  Patches:
    nodes:
      - {id: proj, type: Conv2d, params: {out_channels: $width, kernel_size: $patch_size, stride: $patch_size}}
      - expr: transpose(flatten(proj, 2), 1, 2)
  Layer:
    nodes:
      - {id: norm1, type: LayerNorm, params: {eps: $eps}}
      - {id: attn, type: Attention}
      - {id: h, expr: x + attn}
      - {id: norm2, type: LayerNorm, params: {eps: $eps}}
      - {id: mlp, type: FeedForward}
      - expr: h + mlp
  Attention:
    tensor_parallel: {qkv: {style: columns, parts: 3}, proj: rows}
    nodes:
      - {id: qkv, type: Linear, params: {out_features: $(3 * width)}}
      - id: parts
        expr: permute(unflatten(qkv, -1, [3, heads, -1], split=1), [2, 0, 3, 1, 4])
      - id: attended
        expr: flatten(transpose(scaled_dot_product_attention(parts[0], parts[1], parts[2]), 1, 2), 2)
      - {id: proj, type: Linear, params: {out_features: $width}}
  FeedForward:
    tensor_parallel: {fc1: columns, fc2: rows}
    nodes:
      - {id: fc1, type: Linear, params: {out_features: $hidden}}
      - {id: activate, type: GELU}
      - {id: fc2, type: Linear, params: {out_features: $width}}
