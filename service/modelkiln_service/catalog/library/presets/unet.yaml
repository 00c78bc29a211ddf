modelkiln: 1
name: unet
doc: A U-Net that halves the image `depth` times, so its sides must be multiples of 2 ** depth.
params:
  in_channels: 3
  classes: 2
  width: {default: 16, doc: The channels at full size. Each level doubles them.}
  depth: 3
  activation: {role: activation, default: relu}
inputs:
  image: {shape: [B, $in_channels, H, W]}
nodes:
  - {id: body, type: Level, params: {channels: $width, below: $depth}}
  - {id: head, type: Conv2d, params: {out_channels: $classes, kernel_size: 1}}
outputs:
  logits: {value: head, shape: [B, $classes, H, W]}
blocks:
  Level:
    params: {channels: {type: int}, below: {type: int, doc: The levels under this one.}}
    nodes:
      - {id: encode, type: Conv, repeat: 2, params: {channels: $channels}}
      - {id: down, type: MaxPool2d, when: $(below > 0), params: {kernel_size: 2}}
      - {id: inner, type: Level, when: $(below > 0), params: {channels: $(2 * channels), below: $(below - 1)}}
      - {id: up, type: ConvTranspose2d, when: $(below > 0), params: {out_channels: $channels, kernel_size: 2, stride: 2}}
      - id: joined
        expr: cat([encode, up], 1) if below > 0 else up
      - {id: decode, type: Conv, repeat: 2, when: $(below > 0), params: {channels: $channels}}
  Conv:
    params: {channels: {type: int}}
    nodes:
      - {id: conv, type: Conv2d, params: {out_channels: $channels, kernel_size: 3, padding: 1, bias: false}}
      - {id: norm, type: BatchNorm2d}
      - {id: activate, type: $activation}
