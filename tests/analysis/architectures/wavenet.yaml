# Gated causal convolutions, whose skip outputs are summed.
modelkiln: 1
params: {ch: 8}
inputs: {audio: {shape: [B, 1, T]}, cond: {shape: [B, 4, T], optional: true}}
blocks:
  Res:
    params: {dilation: 1}
    inputs: {x: {shape: [B, C, T]}, cond: {shape: [B, 4, T], optional: true}}
    nodes:
      - expr: pad(x, (dilation, 0))
      - {id: conv, type: Conv1d, params: {out_channels: $(2 * C), kernel_size: 2, dilation: $dilation}}
      - id: c
        expr: zeros([B, 4, T]) if cond is None else cond
      - {id: film, type: Conv1d, params: {out_channels: $(2 * C), kernel_size: 1}}
      - {id: z, expr: conv + film}
      - id: gated
        expr: tanh(z[:, :C]) * sigmoid(z[:, C:])
      - {id: res, type: Conv1d, params: {out_channels: $C, kernel_size: 1}}
      - {id: skip, type: Conv1d, inputs: gated, params: {out_channels: $C, kernel_size: 1}}
      - {id: out, expr: x + res}
    outputs: {out: out, skip: skip}
nodes:
  - {id: stem, type: Conv1d, params: {out_channels: $ch, kernel_size: 1}}
  - {id: layers, type: Res, repeat: 4, inputs: [stem, cond], params: {dilation: $(2 ** index)}}
  - expr: sum(stack(layers[:].skip), 0)
