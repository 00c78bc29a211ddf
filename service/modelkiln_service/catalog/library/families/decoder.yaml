modelkiln: 1
doc: The decoder of Llama and its heads. A family sets its params, or replaces its blocks.
family:
  extends: [causal, rotary]
  fields:
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: {type: int, default: $num_attention_heads, derived: true}
    head_dim: {type: int, default: $(hidden_size // num_attention_heads), derived: true}
    hidden_act: {default: silu, values: $activations}
    rms_norm_eps: 1e-6
    attention_dropout: 0.0
    tie_word_embeddings: false
    token_classification_bias: true
  requires:
    pad_token_id is None or pad_token_id < vocab_size: pad_token_id must be below vocab_size
    rms_norm_eps >= 0: rms_norm_eps must not be negative
    len(layer_types) == num_hidden_layers: layer_types must have one entry for each layer
    sliding_window is not None or "sliding_attention" not in layer_types:
      layer_types has sliding_attention, which needs a sliding_window
params:
  activation: $hidden_act
  attention_bias: false
  o_proj_bias: $attention_bias
  mlp_bias: false
  qk_norm: false
  norm_rounds_first: true
  attention_sinks: false
  sliding_window: {type: int, optional: true}
  window: $sliding_window
  layer_types: $(["full_attention" if sliding_window is None else "sliding_attention"] * num_hidden_layers)
  mlp_types: $(["MLP"] * num_hidden_layers)
  mlp_only_layers: []
  attention_scale: {type: float, optional: true}
  softcap: {type: float, optional: true}
  final_logit_softcapping: {type: float, optional: true}
  embed_scale: {type: float, optional: true}
blocks:
  RMSNorm:
    doc: In half precision, Llama's rounds before it applies the weight, and torch's after.
    params: {eps: 1e-6}
    inputs: {x: {shape: [..., D]}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$D]}, init: ones}
      - expr: weight * rms_norm(x, [D], eps=eps) if norm_rounds_first else rms_norm(x, [D], weight, eps)
  Attention:
    params: {layer_type: full_attention}
    inputs: &layer_inputs {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, sinks: split, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(num_attention_heads * head_dim), bias: $attention_bias}}
      - {id: k_proj, type: Linear, inputs: x, params: &kv {out_features: $(num_key_value_heads * head_dim), bias: $attention_bias}}
      - {id: v_proj, type: Linear, inputs: x, params: *kv}
      - expr: unflatten(q_proj, -1, [-1, head_dim])
      - {id: q_norm, type: RMSNorm, params: &eps {eps: $rms_norm_eps}, when: $qk_norm}
      - expr: unflatten(k_proj, -1, [-1, head_dim])
      - {id: k_norm, type: RMSNorm, params: *eps, when: $qk_norm}
      - {id: q, expr: "rope(transpose(q_norm, 1, 2), cos, sin)"}
      - {id: k, expr: "rope(transpose(k_norm, 1, 2), cos, sin)"}
      - {id: v, expr: "transpose(unflatten(v_proj, -1, [-1, head_dim]), 1, 2)"}
      - {id: sinks, type: Parameter, params: {shape: [$num_attention_heads]}, init: {name: normal, std: $init_std}, when: $attention_sinks}
      - {id: sink_scores, expr: "sinks if attention_sinks else None"}
      - id: attend
        type: Attend
        inputs: [q, k, v, mask, documents, sink_scores]
        params:
          dropout_p: $attention_dropout
          scale: $attention_scale
          window: $(window if layer_type == "sliding_attention" else None)
          softcap: $softcap
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size, bias: $o_proj_bias}}
  MLP:
    params: {width: $intermediate_size}
    tensor_parallel: {gate_proj: columns, up_proj: columns, down_proj: rows}
    nodes:
      - {id: gate_proj, type: Linear, inputs: x, params: &wide {out_features: $width, bias: $mlp_bias}}
      - {id: up_proj, type: Linear, inputs: x, params: *wide}
      - {id: act_fn, type: Activation, inputs: gate_proj, params: {kind: $activation}}
      - expr: act_fn * up_proj
      - {id: down_proj, type: Linear, params: {out_features: $hidden_size, bias: $mlp_bias}}
  DecoderLayer:
    params: {layer_type: full_attention, mlp_type: MLP}
    inputs: *layer_inputs
    nodes:
      - {id: input_layernorm, type: RMSNorm, params: *eps}
      - {id: self_attn, type: Attention, inputs: [input_layernorm, cos, sin, mask, documents], params: {layer_type: $layer_type}}
      - {id: h, expr: x + self_attn}
      - {id: post_attention_layernorm, type: RMSNorm, params: *eps}
      - {id: mlp, type: $mlp_type}
      - expr: h + mlp
  Decoder:
    inputs: &inputs
      input_ids: {shape: [B, T], dtype: int64}
      attention_mask: {shape: [B, T], dtype: int64, optional: true}
      position_ids: {shape: [B, T], dtype: int64, optional: true}
    init:
      "@Embedding.weight": &normal {name: normal, std: $init_std}
      "@Linear.weight": *normal
      "@Linear.bias": zeros
    tensor_parallel: {embed_tokens: rows}
    nodes:
      - id: embed_tokens
        type: Embedding
        params: {num_embeddings: $vocab_size, embedding_dim: $hidden_size, padding_idx: $pad_token_id}
      # The scale is rounded to the model's dtype first, as in transformers.
      - {id: embedded, expr: "embed_tokens * new_full(embed_tokens, [], embed_scale)", when: $(embed_scale is not None)}
      - {id: places, type: Positions, inputs: &passed [input_ids, attention_mask, position_ids]}
      - {id: rotary_emb, type: Rotary}
      - id: layers
        type: DecoderLayer
        repeat: $num_hidden_layers
        inputs: [embedded, rotary_emb.cos, rotary_emb.sin, places.mask, places.documents]
        params: {layer_type: "$(layer_types[index])", mlp_type: '$("MLP" if index in mlp_only_layers else mlp_types[index])'}
      - {id: norm, type: RMSNorm, params: *eps}
    outputs: {last_hidden_state: norm}
  CausalLM:
    inputs: *inputs
    init: {lm_head.weight: *normal}
    tensor_parallel: {lm_head: gathered_columns}
    nodes:
      - &model {id: model, type: Decoder, inputs: *passed}
      - id: lm_head
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("model.embed_tokens.weight" if tie_word_embeddings else None)'}
      - id: capped
        expr: tanh(lm_head / final_logit_softcapping) * final_logit_softcapping
        when: $(final_logit_softcapping is not None)
    outputs: {logits: capped}
  SequenceClassifier:
    inputs: *inputs
    nodes:
      - *model
      - {id: pooled, type: LastToken, inputs: [model, input_ids, attention_mask]}
      - {id: score, type: Linear, params: {out_features: $num_labels, bias: false}, init: {weight: *normal}}
    outputs: {logits: score}
  TokenClassifier:
    inputs: *inputs
    init: {score.weight: *normal, "@Linear.bias": zeros}
    nodes:
      - *model
      - {id: dropout, type: Dropout, params: {p: $classifier_dropout}}
      - {id: score, type: Linear, params: {out_features: $num_labels, bias: $token_classification_bias}}
    outputs: {logits: score}
  QuestionAnswerer:
    inputs: *inputs
    nodes:
      - *model
      - &qa_outputs {id: qa_outputs, type: Linear, params: {out_features: 2}, init: {weight: *normal, bias: zeros}}
      - &span {id: span, expr: "unbind(qa_outputs, -1)"}
    outputs: &ends {start_logits: span.0, end_logits: span.1}
  LegacyQuestionAnswerer:
    doc: Its decoder is named `transformer`.
    inputs: *inputs
    nodes:
      - {id: transformer, type: Decoder, inputs: *passed}
      - *qa_outputs
      - *span
    outputs: *ends
key_rules:
  - {optional_prefix: model}
  - {optional_prefix: transformer}
