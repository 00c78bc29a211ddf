modelkiln: 1
doc: The text model of Gemma 3. Most layers have a window, and rotary frequencies of their own.
family:
  model_type: gemma3_text
  extends: [gemma2]
  architectures:
    Gemma3ForCausalLM: CausalLM
    Gemma3TextModel: Decoder
    Gemma3TextForSequenceClassification: SequenceClassifier
    Gemma2ForCausalLM: null
    Gemma2Model: null
    Gemma2ForSequenceClassification: null
    Gemma2ForTokenClassification: null
  fields:
    vocab_size: 262208
    max_position_embeddings: 131072
    final_logit_softcapping: {type: float, optional: true}
    use_bidirectional_attention: false
    sliding_window_pattern: 6
    layer_types:
      type: list
      default: >-
        $(((["sliding_attention"] * min(sliding_window_pattern - 1, num_hidden_layers) + ["full_attention"])
        * (num_hidden_layers // sliding_window_pattern + 1))[:num_hidden_layers])
      values: [full_attention, sliding_attention]
      derived: true
    rope_theta: {default: 1000000.0, from: [rope_scaling.rope_theta, rope_parameters.full_attention.rope_theta, rope_theta]}
    rope_type:
      default: default
      from: [rope_scaling.rope_type, rope_parameters.full_attention.rope_type, rope_parameters.full_attention.type]
      values: [default, linear, dynamic, llama3, yarn, longrope, proportional]
    partial_rotary_factor:
      default: 1.0
      from: [rope_scaling.partial_rotary_factor, rope_parameters.full_attention.partial_rotary_factor, partial_rotary_factor]
    rope_scaling: {type: dict, optional: true, from: [rope_scaling, rope_parameters.full_attention]}
    rope_local_base_freq: {default: 10000.0, from: [rope_parameters.sliding_attention.rope_theta, rope_local_base_freq]}
    rope_local_type:
      default: default
      from: [rope_parameters.sliding_attention.rope_type, rope_parameters.sliding_attention.type]
      values: [default, linear, dynamic, llama3, yarn, longrope]
    rope_local_scaling: {type: dict, optional: true, from: [rope_parameters.sliding_attention]}
  fixed:
    # transformers 5 truncates whatever these say.
    rope_scaling.truncate: [true]
    rope_parameters.full_attention.truncate: [true]
    rope_parameters.sliding_attention.truncate: [true]
  # transformers 5 reads none of these.
  ignored: [attn_logit_softcapping, original_max_position_embeddings, rope_scaling.type]
params:
  qk_norm: true
  softcap: {type: float, optional: true}
  causal: $(is_causal and not use_bidirectional_attention)
  detects_packing: $(is_causal or use_bidirectional_attention)
  window: $(sliding_window // 2 if use_bidirectional_attention else sliding_window)
  rope_overrides: $({})
  rope_local_options: >-
    $(None if rope_local_type == "default" else (rope_local_scaling or {})
    | {"rope_type": rope_local_type, "max_position_embeddings": max_position_embeddings})
blocks:
  Rotary:
    doc: The tables of the full layers, and then those of the sliding layers.
    inputs: {positions: {}}
    nodes:
      - {id: wide, expr: "rope_tables(positions, head_dim, rope_theta, rope_options)"}
      - {id: local, expr: "rope_tables(positions, head_dim, rope_local_base_freq, rope_local_options)"}
      - {id: both, expr: "[stack([wide.cos, local.cos]), stack([wide.sin, local.sin])]"}
    outputs: {cos: both.0, sin: both.1}
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP, table: $(int(layer_type == "sliding_attention"))}
    inputs: {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: &eps {eps: $rms_norm_eps}}
      - {id: own, expr: "[cos[table], sin[table]]"}
      - {id: self_attn, type: Attention, inputs: [input_layernorm, own.0, own.1, mask, documents], params: {layer_type: $layer_type}}
      - {id: post_attention_layernorm, type: RMSNorm, params: *eps}
      - {id: h, expr: x + post_attention_layernorm}
      - {id: pre_feedforward_layernorm, type: RMSNorm, params: *eps}
      - {id: mlp, type: $mlp_type}
      - {id: post_feedforward_layernorm, type: RMSNorm, params: *eps}
      - expr: h + post_feedforward_layernorm
