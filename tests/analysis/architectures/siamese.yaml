# One tower for two images of different sizes.
modelkiln: 1
inputs: {a: {shape: [B, 1, H, W]}, b: {shape: [N, 1, H2, W2]}}
blocks:
  Tower:
    nodes:
      - {id: conv, type: Conv2d, params: {out_channels: 4, kernel_size: 3}}
      - {id: bn, type: BatchNorm2d}
      - {type: AdaptiveAvgPool2d, params: {output_size: [1, 1]}}
      - {id: f, type: Flatten}
      - expr: normalize(f, dim=-1)
nodes:
  - {id: left, type: Tower, inputs: a, share: tower}
  - {id: right, type: Tower, inputs: b, share: tower}
  - {id: scale, type: Parameter, params: {shape: []}, init: {name: constant, value: $(log(1 / 0.07))}}
  - expr: exp(scale) * left @ t(right)
