modelkiln: 1
doc: Mamba-2, a state-space model with no attention.
family:
  model_type: mamba2
  extends: [recurrent]
  architectures:
    Mamba2ForCausalLM: CausalLM
    Mamba2Model: Backbone
  fields:
    vocab_size: 32768
    hidden_size: 4096
    num_hidden_layers: 64
    expand: 2
    num_heads: 128
    head_dim: 64
    state_size: 128
    n_groups: 8
    conv_kernel: 4
    use_bias: false
    use_conv_bias: true
    hidden_act: {default: silu, values: $activations}
    layer_norm_epsilon: 1e-5
    residual_in_fp32: true
    time_step_limit: [0.0, .inf]
    tie_word_embeddings: false
    initializer_range: 0.1
    rescale_prenorm_residual: false
    time_step_min: 0.001
    time_step_max: 0.1
    time_step_floor: 0.0001
  # chunk_size changes only how the work is cut up, and transformers computes with none of the others.
  ignored: [chunk_size, time_step_rank, time_step_scale, time_step_init_scheme, intermediate_size, norm_before_gate, rms_norm]
  requires:
    hidden_size * expand == num_heads * head_dim: hidden_size * expand must be num_heads * head_dim
    n_groups > 0 and num_heads % n_groups == 0: n_groups must divide num_heads
    len(time_step_limit) == 2: time_step_limit must be a lower and an upper limit
params:
  init_std: $(initializer_range or 0.02)
  inner: $(num_heads * head_dim)
blocks:
  Norm:
    doc: An RMSNorm whose input may be float32 in a half-precision model.
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$hidden_size]}, init: ones}
      - expr: weight * rms_norm(x, [hidden_size], eps=layer_norm_epsilon)
  GatedNorm:
    doc: Gates its input, and then normalises each group of heads.
    inputs: {x: {}, gate: {}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$inner]}, init: ones}
      - {id: gated, expr: "unflatten(x * silu(float(gate)), -1, [n_groups, -1])"}
      - expr: to(weight * flatten(rms_norm(gated, [inner // n_groups], eps=layer_norm_epsilon), -2), model_dtype)
  Mixer:
    params:
      states: $(n_groups * state_size)
      out_bound: $(rsqrt(inner * (num_hidden_layers if rescale_prenorm_residual else 1)))
    inputs: {x: {}, is_padding: {optional: true}}
    nodes:
      - expr: x if is_padding is None else masked_fill(x, is_padding, 0)
      - {id: in_proj, type: Linear, params: {out_features: $(2 * inner + 2 * states + num_heads), bias: $use_bias}}
      - {id: projected, expr: "split(in_proj, [inner, inner + 2 * states, num_heads], -1)", outputs: [gate, xBC, dt]}
      - {id: conv1d, type: CausalConv, inputs: projected.xBC, params: {kernel_size: $conv_kernel, has_bias: $use_conv_bias}}
      - {id: act, type: Activation, params: {kind: $hidden_act}}
      - id: mixed
        expr: split(float(act if is_padding is None else masked_fill(act, is_padding, 0)), [inner, states, states], -1)
        outputs: [x, B, C]
      - id: dt_bias
        type: Parameter
        params: &per_head {shape: [$num_heads]}
        init:
          name: formula
          let:
            dt: clamp(exp(log(time_step_min) + rand(shape) * log(time_step_max / time_step_min)), min=time_step_floor)
          expr: dt + log(-expm1(-dt))
      - {id: A_log, type: Parameter, params: *per_head, init: {name: formula, expr: "log(arange(1, num_heads + 1))"}}
      - {id: D, type: Parameter, params: *per_head, init: ones}
      - {id: dt, expr: "clamp(softplus(float(projected.dt) + float(dt_bias)), time_step_limit[0], time_step_limit[1])"}
      - id: scan
        expr: >-
          mamba2_scan(unflatten(mixed.x, -1, [num_heads, -1]), dt, -exp(float(A_log)),
          unflatten(mixed.B, -1, [n_groups, -1]), unflatten(mixed.C, -1, [n_groups, -1]), float(D))
      - {id: scanned, expr: "flatten(scan.output, 2)"}
      - {id: norm, type: GatedNorm, inputs: [scanned, projected.gate]}
      - id: out_proj
        type: Linear
        params: {out_features: $hidden_size, bias: $use_bias}
        init: {weight: {name: uniform, a: $(-out_bound), b: $out_bound}}
  Layer:
    inputs: {x: {}, is_padding: {optional: true}}
    nodes:
      - expr: to(x, model_dtype)
      - {id: norm, type: Norm}
      - {id: mixer, type: Mixer, inputs: [norm, is_padding]}
      - expr: x + mixer
  Backbone:
    inputs: &inputs
      input_ids: {shape: [B, T], dtype: int64}
      attention_mask: {shape: [B, T], dtype: int64, optional: true}
    init:
      "@Embedding.weight": &normal {name: normal, std: $init_std}
      "@Linear.weight": *normal
      "@Linear.bias": zeros
    nodes:
      - {id: embeddings, type: Embedding, params: {num_embeddings: $vocab_size, embedding_dim: $hidden_size}}
      - {id: residual, expr: float(embeddings), when: $residual_in_fp32}
      - {id: is_padding, expr: "None if attention_mask is None else attention_mask[:, :, None] == 0"}
      - {id: layers, type: Layer, repeat: $num_hidden_layers, inputs: [residual, is_padding]}
      - {id: norm_f, type: Norm}
    outputs: {last_hidden_state: norm_f}
  CausalLM:
    inputs: *inputs
    init: {lm_head.weight: *normal}
    nodes:
      - {id: backbone, type: Backbone, inputs: [input_ids, attention_mask]}
      - expr: to(backbone, model_dtype)
      - id: lm_head
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("backbone.embeddings.weight" if tie_word_embeddings else None)'}
      - {id: widened, expr: float(lm_head)}
    outputs: {logits: widened}
key_rules:
  - {from: "**.embedding.weight", to: "**.embeddings.weight", read_only: true}
  - {allow_unused: lm_head.weight}
  - {optional_prefix: backbone}
