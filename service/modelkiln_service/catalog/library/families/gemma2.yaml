modelkiln: 1
doc: Gemma 2, with norms on both sides of each branch, a window in every other layer, and soft caps.
family:
  model_type: gemma2
  extends: [decoder, centred_norm]
  architectures:
    Gemma2ForCausalLM: CausalLM
    Gemma2Model: Decoder
    Gemma2ForSequenceClassification: SequenceClassifier
    Gemma2ForTokenClassification: TokenClassifier
  fields:
    vocab_size: 256000
    hidden_size: 2304
    intermediate_size: 9216
    num_hidden_layers: 26
    num_attention_heads: 8
    num_key_value_heads: 4
    head_dim: 256
    hidden_activation: {default: gelu_pytorch_tanh, values: $activations}
    max_position_embeddings: 8192
    pad_token_id: {type: int, default: 0, optional: true}
    tie_word_embeddings: true
    attention_bias: false
    query_pre_attn_scalar: 256.0
    sliding_window: {type: int, default: 4096, optional: true}
    layer_types:
      type: list
      default: $((["sliding_attention", "full_attention"] * num_hidden_layers)[:num_hidden_layers])
      values: [full_attention, sliding_attention]
      derived: true
    final_logit_softcapping: {type: float, default: 30.0, optional: true}
    attn_logit_softcapping: {type: float, default: 50.0, optional: true}
  fixed:
    use_bidirectional_attention: [false]  # In transformers, its effect depends on the attention kernel.
  ignored: [hidden_act, sliding_window_size]
params:
  activation: $hidden_activation
  attention_scale: $(query_pre_attn_scalar ** -0.5)
  softcap: $attn_logit_softcapping
  embed_scale: $(hidden_size ** 0.5)
blocks:
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP}
    inputs: {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: &eps {eps: $rms_norm_eps}}
      - {id: self_attn, type: Attention, inputs: [input_layernorm, cos, sin, mask, documents], params: {layer_type: $layer_type}}
      - {id: post_attention_layernorm, type: RMSNorm, params: *eps}
      - {id: h, expr: x + post_attention_layernorm}
      - {id: pre_feedforward_layernorm, type: RMSNorm, params: *eps}
      - {id: mlp, type: $mlp_type}
      - {id: post_feedforward_layernorm, type: RMSNorm, params: *eps}
      - expr: h + post_feedforward_layernorm
