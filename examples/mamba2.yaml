# 128,989,632 parameters. The defaults are those of mamba2-130m, and the keys those of transformers' Mamba2ForCausalLM.
# To decode, pass each call the two states that the call before it gave. Leaving them out is the same as passing zeros.
modelkiln: 1
name: mamba2
params:
  vocab: 50288
  width: 768
  depth: 24
  heads: 24
  head_dim: 64
  groups: 1
  state_size: 128
  kernel: 4
  chunk_size: 64
  eps: 1e-5
  inner: $(heads * head_dim)
  channels: $(inner + 2 * groups * state_size)
inputs:
  input_ids: {shape: [B, T], dtype: int64}
  conv_states: {shape: [$depth, B, $(kernel - 1), $channels], optional: true}
  ssm_states: {shape: [$depth, B, $heads, $head_dim, $state_size], dtype: float32, optional: true}
blocks:
  # A depthwise Conv1d along axis 1. As a conv2d it leaves the channels last in memory, which is several times faster.
  CausalConv:
    inputs: {x: {}, state: {optional: true}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$channels, 1, $kernel]}, init: {name: uniform, a: -0.5, b: 0.5}}
      - {id: bias, type: Parameter, params: {shape: [$channels]}, init: {name: uniform, a: -0.5, b: 0.5}}
      - {id: window, expr: "pad(x, [0, 0, kernel - 1, 0]) if state is None else cat([state, x], 1)"}
      - id: image
        expr: conv2d(permute(window[:, :, None], 0, 3, 1, 2), weight[..., None], bias, groups=channels)
      - {id: y, expr: "flatten(permute(image, 0, 2, 3, 1), 2)"}
      - {id: tail, expr: "clone(window[:, size(x, 1):])"}
    outputs: {y: y, next_state: tail}
  GatedNorm:
    inputs: {x: {}, gate: {}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$inner]}, init: ones}
      - {id: gated, expr: "unflatten(x * silu(gate), -1, [groups, -1])"}
      - expr: flatten(rms_norm(gated, [inner // groups], eps=eps), -2) * weight
  Mixer:
    inputs: {x: {}, conv_state: {optional: true}, ssm_state: {optional: true}}
    nodes:
      - {id: in_proj, type: Linear, inputs: x, params: {out_features: $(inner + channels + heads), bias: false}}
      - {id: projected, expr: "split(in_proj, [inner, channels, heads], -1)", outputs: [gate, xBC, dt]}
      - {id: conv1d, type: CausalConv, inputs: [projected.xBC, conv_state]}
      - id: mixed
        expr: split(silu(conv1d), [inner, groups * state_size, groups * state_size], -1)
        outputs: [x, B, C]
      - id: dt_bias
        type: Parameter
        params: {shape: [$heads], dtype: float32}
        init: {name: formula, let: {dt: exp(log(0.001) + rand(shape) * log(100))}, expr: dt + log(-expm1(-dt))}
      - id: A_log
        type: Parameter
        params: {shape: [$heads], dtype: float32}
        init: {name: formula, expr: "log(arange(1, heads + 1))"}
      - {id: D, type: Parameter, params: {shape: [$heads], dtype: float32}, init: ones}
      - id: scan
        expr: >-
          mamba2_scan(
          unflatten(mixed.x, -1, [heads, -1]), softplus(projected.dt + dt_bias), -exp(A_log),
          unflatten(mixed.B, -1, [groups, -1]), unflatten(mixed.C, -1, [groups, -1]), D,
          initial_state=ssm_state, chunk_size=chunk_size)
      - {id: y, expr: "flatten(scan.output, 2)"}
      - {id: norm, type: GatedNorm, inputs: [y, projected.gate]}
      - {id: out_proj, type: Linear, params: {out_features: $width, bias: false}}
    outputs: {y: out_proj, next_conv_state: conv1d.next_state, next_ssm_state: scan.final_state}
  Layer:
    params: {layer_idx: 0}
    inputs: {x: {}, conv_states: {optional: true}, ssm_states: {optional: true}}
    nodes:
      - {id: norm, type: RMSNorm, inputs: x, params: {eps: $eps}}
      - {id: conv_state, expr: "None if conv_states is None else conv_states[layer_idx]"}
      - {id: ssm_state, expr: "None if ssm_states is None else ssm_states[layer_idx]"}
      - {id: mixer, type: Mixer, inputs: [norm, conv_state, ssm_state]}
      - {id: y, expr: x + mixer}
    outputs: {y: y, next_conv_state: mixer.next_conv_state, next_ssm_state: mixer.next_ssm_state}
  Backbone:
    inputs: {x: {}, conv_states: {optional: true}, ssm_states: {optional: true}}
    nodes:
      - {id: embeddings, type: Embedding, inputs: x, params: {num_embeddings: $vocab, embedding_dim: $width}, init: {weight: {name: normal, std: 0.02}}}
      - {id: layers, type: Layer, repeat: $depth, inputs: [embeddings, conv_states, ssm_states], params: {layer_idx: $index}}
      - {id: norm_f, type: RMSNorm, params: {eps: $eps}}
      - {id: conv, expr: "stack(layers[:].next_conv_state)"}
      - {id: ssm, expr: "stack(layers[:].next_ssm_state)"}
    outputs: {y: norm_f, next_conv_states: conv, next_ssm_states: ssm}
nodes:
  - {id: backbone, type: Backbone, inputs: [input_ids, conv_states, ssm_states]}
  - {id: lm_head, type: Linear, params: {out_features: $vocab, bias: false}, tie: {weight: backbone.embeddings.weight}}
outputs:
  logits: lm_head
  next_conv_states: backbone.next_conv_states
  next_ssm_states: backbone.next_ssm_states
