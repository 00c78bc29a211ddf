modelkiln: 1
name: broken
inputs:
  image: {shape: [B, 3, 32, 32]}
blocks:
  Residual:
    doc: Two convolutions and a skip.
    params: {width: {type: int}}
    inputs:
      x: {shape: [B, C, H, W]}
    nodes:
      - {id: conv1, type: Conv2d, params: {out_channels: $width, kernel_size: 3, padding: 1}}
      - {id: conv2, type: Conv2d, params: {in_channels: 8, out_channels: $width, kernel_size: 3, padding: 1}}
      - {id: sum, expr: relu(x + conv2)}
nodes:
  - {id: stem, type: Conv2d, params: {out_channels: 16, kernel_size: 3, padding: 1}}
  - {id: body, type: Residual, repeat: 3, params: {width: 16}}
  - {id: flat, type: Flatten}
  - {id: head, type: Linear, params: {out_features: 10}}
  - {id: side, type: Lienar, inputs: stem, params: {out_features: 4}}
outputs:
  logits: head
  extra: side
