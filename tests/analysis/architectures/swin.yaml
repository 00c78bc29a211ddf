# Attention within shifted windows, with relative positions.
modelkiln: 1
params: {width: 8, heads: 2, window: 4}
inputs: {image: {shape: [B, 3, H, W]}}
blocks:
  Swin:
    params: {shift: 0}
    inputs: {x: {shape: [B, H, W, C]}}
    nodes:
      - {id: norm, type: LayerNorm}
      - id: rolled
        expr: roll(norm, shifts=(-shift, -shift), dims=(1, 2)) if shift > 0 else norm
      - id: windows
        expr: view(permute(view(rolled, B, H // window, window, W // window, window, C), 0, 1, 3, 2, 4, 5), -1, window * window, C)
      - {id: qkv, type: Linear, params: {out_features: $(3 * C)}}
      - id: p
        expr: permute(reshape(qkv, [size(qkv, 0), window * window, 3, heads, C // heads]), [2, 0, 3, 1, 4])
      - {id: table, type: Parameter, params: {shape: ["$((2 * window - 1) ** 2)", $heads]}, init: {name: trunc_normal, std: 0.02}}
      - id: pos
        expr: arange(window * window)
      - id: rel
        expr: (pos[:, None] // window - pos[None] // window + window - 1) * (2 * window - 1) + pos[:, None] % window - pos[None] % window + window - 1
      - id: scores
        expr: p[0] @ transpose(p[1], -2, -1) * (C // heads) ** -0.5 + permute(table[rel], 2, 0, 1)
      - id: region
        expr: (long(arange(H) >= H - window) + long(arange(H) >= H - shift))[:, None] * 3 + (long(arange(W) >= W - window) + long(arange(W) >= W - shift))[None]
      - id: rw
        expr: reshape(permute(reshape(region, [H // window, window, W // window, window]), [0, 2, 1, 3]), [-1, window * window])
      - id: masked
        expr: view(view(scores, B, -1, heads, window ** 2, window ** 2) + where(rw[:, None] != rw[:, :, None], -100.0, 0.0)[None, :, None], -1, heads, window ** 2, window ** 2) if shift else scores
      - expr: reshape(transpose(softmax(masked, -1) @ p[2], 1, 2), [-1, window * window, C])
      - {id: proj, type: Linear, params: {out_features: $C}}
      - id: merged
        expr: reshape(permute(view(proj, -1, H // window, W // window, window, window, C), 0, 1, 3, 2, 4, 5), [B, H, W, C])
      - expr: x + roll(merged, (shift, shift), (1, 2))
  Merge:
    inputs: {x: {shape: [B, H, W, C]}}
    nodes:
      - expr: cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
      - {id: reduce, type: Linear, params: {out_features: $(2 * C), bias: false}}
nodes:
  - {id: embed, type: Conv2d, params: {out_channels: $width, kernel_size: 2, stride: 2}}
  - {type: Permute, params: {dims: [0, 2, 3, 1]}}
  - {id: s1, type: Swin, repeat: 2, params: {shift: $(0 if index % 2 == 0 else window // 2)}}
  - {id: merge, type: Merge}
  - {id: s2, type: Swin, repeat: 2, params: {shift: $(0 if index % 2 == 0 else window // 2)}}
  - expr: mean(s2, dim=(1, 2))
