modelkiln: 1
doc: The decoder of Qwen3-Next and Qwen3.5. Most layers are gated delta nets, and the others have gated attention.
family:
  extends: [decoder, centred_norm, recurrent]
  fields:
    num_attention_heads: 16
    head_dim: 256
    max_position_embeddings: 32768
    attention_bias: false
    partial_rotary_factor:
      default: 0.25
      if_null: 1.0
      from: [rope_scaling.partial_rotary_factor, rope_parameters.partial_rotary_factor, partial_rotary_factor]
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    mlp_only_layers: []
    full_attention_interval: 4
    layer_types:
      type: list
      default: >-
        $(((["linear_attention"] * min(full_attention_interval - 1, num_hidden_layers) + ["full_attention"])
        * (num_hidden_layers // max(full_attention_interval, 1) + 1))[:num_hidden_layers])
      values: [linear_attention, full_attention, mamba, attention]  # The last two are older names of the first two.
      derived: true
  fixed:
    use_sliding_window: [false]
    attn_output_gate: [true]
  ignored: [mtp_num_hidden_layers, mtp_use_dedicated_embeddings, mamba_ssm_dtype]
  requires:
    full_attention_interval > 0: full_attention_interval must be at least 1
    linear_num_key_heads > 0 and linear_num_value_heads % linear_num_key_heads == 0:
      linear_num_key_heads must divide linear_num_value_heads
params:
  partial_rotary: true
  fused_in_proj: false
blocks:
  Attention:
    doc: Half of each head's projection is its query, and half gates its result.
    inputs: &layer_inputs {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(2 * num_attention_heads * head_dim), bias: $attention_bias}}
      - {id: k_proj, type: Linear, inputs: x, params: &kv {out_features: $(num_key_value_heads * head_dim), bias: $attention_bias}}
      - {id: v_proj, type: Linear, inputs: x, params: *kv}
      - {id: halves, expr: "chunk(unflatten(q_proj, -1, [-1, 2 * head_dim]), 2, -1)", outputs: [query, gate]}
      - {id: q_norm, type: RMSNorm, inputs: halves.query, params: &eps {eps: $rms_norm_eps}}
      - expr: unflatten(k_proj, -1, [-1, head_dim])
      - {id: k_norm, type: RMSNorm, params: *eps}
      - {id: q, expr: "rope(transpose(q_norm, 1, 2), cos, sin)"}
      - {id: k, expr: "rope(transpose(k_norm, 1, 2), cos, sin)"}
      - {id: v, expr: "transpose(unflatten(v_proj, -1, [-1, head_dim]), 1, 2)"}
      - {id: attend, type: Attend, inputs: [q, k, v, mask, documents], params: {dropout_p: $attention_dropout}}
      - expr: attend * sigmoid(flatten(halves.gate, 2))
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size, bias: $attention_bias}}
  GatedNorm:
    doc: Normalises each head, and then gates it.
    inputs: {x: {shape: [..., D]}, gate: {}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$D]}, init: ones}
      - expr: type_as(weight * rms_norm(x, [D], eps=rms_norm_eps) * silu(float(reshape_as(gate, x))), x)
  GatedDeltaNet:
    params:
      key_heads: $linear_num_key_heads
      value_heads: $linear_num_value_heads
      keys: $(key_heads * linear_key_head_dim)
      values: $(value_heads * linear_value_head_dim)
      apart: $(not fused_in_proj)
    inputs: {x: {}, mask: {optional: true}}
    tensor_parallel: {in_proj_qkvz: gathered_columns, in_proj_qkv: gathered_columns, in_proj_z: gathered_columns, out_proj: rows}
    nodes:
      - {id: kept, expr: "x if mask is None else masked_fill(x, ~mask[:, 0, 0, :, None], 0)"}
      # Two projections that are laid out by key head, or four plain ones.
      - {id: in_proj_qkvz, type: Linear, inputs: kept, params: {out_features: $(2 * keys + 2 * values), bias: false}, when: $fused_in_proj}
      - {id: in_proj_ba, type: Linear, inputs: kept, params: {out_features: $(2 * value_heads), bias: false}, when: $fused_in_proj}
      - {id: in_proj_qkv, type: Linear, inputs: kept, params: {out_features: $(2 * keys + values), bias: false}, when: $apart}
      - {id: in_proj_z, type: Linear, inputs: kept, params: {out_features: $values, bias: false}, when: $apart}
      - {id: in_proj_b, type: Linear, inputs: kept, params: &gates {out_features: $value_heads, bias: false}, when: $apart}
      - {id: in_proj_a, type: Linear, inputs: kept, params: *gates, when: $apart}
      - id: projected
        expr: >-
          [in_proj_qkv, in_proj_z] if apart
          else split(unflatten(in_proj_qkvz, -1, [key_heads, -1]), [linear_key_head_dim] * 2 + [values // key_heads] * 2, -1)
      - id: qkv
        expr: projected[0] if apart else cat([flatten(projected[0], 2), flatten(projected[1], 2), flatten(projected[2], 2)], -1)
      - {id: z, expr: "projected[-1]"}
      - id: gates
        expr: "[in_proj_b, in_proj_a] if apart else chunk(unflatten(in_proj_ba, -1, [key_heads, -1]), 2, -1)"
        outputs: [b, a]
      - id: conv1d
        type: CausalConv
        inputs: qkv
        params: {kernel_size: $linear_conv_kernel_dim}
        init: {weight: {name: normal, std: $init_std}}
      - {id: act, type: Activation, params: {kind: $activation}}
      - {id: mixed, expr: "split(act, [keys, keys, values], -1)", outputs: [q, k, v]}
      - {id: dt_bias, type: Parameter, params: &per_head {shape: [$value_heads]}, init: ones}
      - {id: A_log, type: Parameter, params: *per_head, init: {name: formula, expr: log(0.01 + 15.99 * rand(shape))}}
      - {id: g, expr: "-exp(float(A_log)) * softplus(float(flatten(gates.a, 2)) + dt_bias)"}
      - id: rule
        expr: >-
          gated_delta_rule(unflatten(mixed.q, -1, [key_heads, -1]), unflatten(mixed.k, -1, [key_heads, -1]),
          unflatten(mixed.v, -1, [value_heads, -1]), g, sigmoid(flatten(gates.b, 2)), use_qk_l2norm=True)
      - {id: norm, type: GatedNorm, inputs: [rule.output, z]}
      - expr: flatten(norm, 2)
      - {id: out_proj, type: Linear, params: {out_features: $hidden_size, bias: false}}
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP, is_linear: '$(layer_type in ["linear_attention", "mamba"])'}
    inputs: *layer_inputs
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: *eps}
      - {id: linear_attn, type: GatedDeltaNet, inputs: [input_layernorm, mask], when: $is_linear}
      - {id: self_attn, type: Attention, inputs: [linear_attn, cos, sin, mask, documents], when: $(not is_linear)}
      - {id: h, expr: x + self_attn}
      - {id: post_attention_layernorm, type: RMSNorm, params: *eps}
      - {id: mlp, type: $mlp_type}
      - expr: h + mlp
key_rules:
  # The layer for multi-token prediction.
  - {ignore: "mtp.**"}
