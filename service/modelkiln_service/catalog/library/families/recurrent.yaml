modelkiln: 1
doc: What the recurrent families share.
blocks:
  CausalConv:
    doc: A depthwise Conv1d along axis 1. As a conv2d it leaves the channels last in memory, which is several times faster.
    params: {kernel_size: {type: int}, has_bias: false}
    inputs: {x: {shape: [B, T, C]}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$C, 1, $kernel_size], in_features: $kernel_size}}
      - {id: bias, type: Parameter, params: {shape: [$C]}, init: zeros, when: $has_bias}
      - {id: image, expr: "permute(pad(x, [0, 0, kernel_size - 1, 0])[:, :, None], 0, 3, 1, 2)"}
      - {id: filtered, expr: "conv2d(image, weight[..., None], bias if has_bias else None, groups=C)"}
      - expr: flatten(permute(filtered, 0, 2, 3, 1), 2)
