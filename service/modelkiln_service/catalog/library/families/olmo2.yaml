modelkiln: 1
doc: OLMo 2, which normalises after each branch, and normalises queries and keys across their heads.
family:
  model_type: olmo2
  extends: [decoder]
  architectures:
    Olmo2ForCausalLM: CausalLM
    Olmo2Model: Decoder
    Olmo2ForSequenceClassification: SequenceClassifier
  fields:
    vocab_size: 50304
    rms_norm_eps: 1e-5
    attention_bias: false
    pad_token_id: {type: int, default: 1, optional: true}
params:
  norm_rounds_first: false
blocks:
  Attention:
    inputs: &inputs {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, q_norm: gathered, k_norm: gathered, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(num_attention_heads * head_dim), bias: $attention_bias}}
      - {id: k_proj, type: Linear, inputs: x, params: &kv {out_features: $(num_key_value_heads * head_dim), bias: $attention_bias}}
      - {id: v_proj, type: Linear, inputs: x, params: *kv}
      - {id: q_norm, type: RMSNorm, inputs: q_proj, params: &eps {eps: $rms_norm_eps}}
      - {id: k_norm, type: RMSNorm, inputs: k_proj, params: *eps}
      - {id: v, expr: "transpose(unflatten(v_proj, -1, [-1, head_dim]), 1, 2)"}
      - {id: q, expr: "type_as(rope(transpose(unflatten(float(q_norm), -1, [-1, head_dim]), 1, 2), cos, sin), v)"}
      - {id: k, expr: "type_as(rope(transpose(unflatten(float(k_norm), -1, [-1, head_dim]), 1, 2), cos, sin), v)"}
      - {id: attend, type: Attend, inputs: [q, k, v, mask, documents], params: {dropout_p: $attention_dropout}}
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size, bias: $attention_bias}}
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP}
    inputs: *inputs
    nodes:
      - {id: self_attn, type: Attention, inputs: [x, cos, sin, mask, documents]}
      - {id: post_attention_layernorm, type: RMSNorm, params: *eps}
      - {id: h, expr: x + post_attention_layernorm}
      - {id: mlp, type: $mlp_type}
      - {id: post_feedforward_layernorm, type: RMSNorm, params: *eps}
      - expr: h + post_feedforward_layernorm
