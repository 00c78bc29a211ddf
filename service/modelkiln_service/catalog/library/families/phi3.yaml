modelkiln: 1
doc: Phi-3 and Phi-4, whose projections are fused, and which may rotate only part of a head.
family:
  model_type: phi3
  extends: [decoder]
  architectures:
    Phi3ForCausalLM: CausalLM
    Phi3Model: Decoder
    Phi3ForSequenceClassification: SequenceClassifier
    Phi3ForTokenClassification: TokenClassifier
  fields:
    vocab_size: 32064
    hidden_size: 3072
    intermediate_size: 8192
    rms_norm_eps: 1e-5
    resid_pdrop: 0.0
    pad_token_id: {type: int, default: 32000, optional: true}
    sliding_window: {type: int, optional: true}
    max_position_embeddings: 4096
    original_max_position_embeddings: 4096
    rope_type:
      default: default
      from: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type, rope_parameters.type]
      values: [default, longrope, su, yarn]  # The last two are old names of longrope.
  # transformers reads none of these.
  ignored: [attention_bias, mlp_bias, lm_head_bias, embd_pdrop, interpolate_factor, full_attn_mod]
params:
  partial_rotary: true
  o_proj_bias: false
  rope_overrides: '$({"rope_type": "longrope", "original_max_position_embeddings": original_max_position_embeddings})'
blocks:
  Attention:
    inputs: &inputs {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {qkv_proj: gathered_columns, o_proj: rows}
    nodes:
      - {id: qkv_proj, type: Linear, params: {out_features: $((num_attention_heads + 2 * num_key_value_heads) * head_dim), bias: false}}
      - {id: heads, expr: "transpose(unflatten(qkv_proj, -1, [-1, head_dim]), 1, 2)"}
      - {id: qkv, expr: "split(heads, [num_attention_heads, num_key_value_heads, num_key_value_heads], 1)"}
      - {id: q, expr: "rope(qkv.0, cos, sin)"}
      - {id: k, expr: "rope(qkv.1, cos, sin)"}
      - {id: attend, type: Attend, inputs: [q, k, qkv.2, mask, documents], params: {dropout_p: $attention_dropout, window: $sliding_window}}
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size, bias: false}}
  MLP:
    tensor_parallel: {gate_up_proj: {style: columns, parts: 2}, down_proj: rows}
    nodes:
      - {id: gate_up_proj, type: Linear, params: {out_features: $(2 * intermediate_size), bias: false}}
      - {id: halves, expr: "chunk(gate_up_proj, 2, -1)", outputs: [gate, up]}
      - {id: activation_fn, type: Activation, inputs: halves.gate, params: {kind: $hidden_act}}
      - expr: activation_fn * halves.up
      - {id: down_proj, type: Linear, params: {out_features: $hidden_size, bias: false}}
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP}
    inputs: *inputs
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: {eps: $rms_norm_eps}}
      - {id: self_attn, type: Attention, inputs: [input_layernorm, cos, sin, mask, documents]}
      - {id: resid_attn_dropout, type: Dropout, params: {p: $resid_pdrop}}
      - {id: h, expr: x + resid_attn_dropout}
      - {id: post_attention_layernorm, type: RMSNorm, params: {eps: $rms_norm_eps}}
      - {id: mlp, type: $mlp_type}
      - {id: resid_mlp_dropout, type: Dropout, params: {p: $resid_pdrop}}
      - expr: h + resid_mlp_dropout
