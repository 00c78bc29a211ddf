modelkiln: 1
doc: GPT-2, with learned positions, and weights that are stored transposed.
family:
  model_type: gpt2
  extends: [causal]
  architectures:
    GPT2LMHeadModel: CausalLM
    GPT2Model: Decoder
    GPT2ForSequenceClassification: SequenceClassifier
    GPT2ForTokenClassification: TokenClassifier
    GPT2ForQuestionAnswering: QuestionAnswerer
  fields:
    vocab_size: 50257
    n_positions: {default: 1024, from: [max_position_embeddings, n_positions]}
    n_embd: {default: 768, from: [hidden_size, n_embd]}
    n_layer: {default: 12, from: [num_hidden_layers, n_layer]}
    n_head: {default: 12, from: [num_attention_heads, n_head]}
    n_inner: {type: int, default: $(4 * n_embd)}
    activation_function: {default: gelu_new, values: $activations}
    layer_norm_epsilon: 1e-5
    resid_pdrop: 0.1
    embd_pdrop: 0.1
    attn_pdrop: 0.1
    scale_attn_weights: true
    scale_attn_by_inverse_layer_idx: false
    tie_word_embeddings: true
  ignored: [
    n_ctx, n_special, predict_special_tokens,
    reorder_and_upcast_attn,  # The scores are always in float32.
    summary_type, summary_use_proj, summary_activation, summary_proj_to_labels, summary_first_dropout,
  ]
  requires:
    n_embd % n_head == 0: n_embd must be a multiple of n_head
params:
  attention_scale: $((n_embd // n_head) ** -0.5 if scale_attn_weights else 1.0)
  residual_std: $(initializer_range / sqrt(2 * n_layer))
blocks:
  Conv1D:
    doc: A Linear whose weight is [inputs, outputs].
    params: {out_features: {type: int}, std: $initializer_range}
    inputs: {x: {shape: [..., D]}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$D, $out_features]}, init: {name: normal, std: $std}}
      - {id: bias, type: Parameter, params: {shape: [$out_features]}, init: zeros}
      - expr: linear(x, t(weight), bias)
  Attention:
    params: {scale: $attention_scale}
    inputs: &layer_inputs {x: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {c_attn: {style: columns, parts: 3}, c_proj: rows}
    nodes:
      - {id: c_attn, type: Conv1D, params: {out_features: $(3 * n_embd)}}
      - {id: qkv, expr: "chunk(transpose(unflatten(c_attn, -1, [-1, n_embd // n_head]), 1, 2), 3, 1)"}
      - {id: attend, type: Attend, inputs: [qkv.0, qkv.1, qkv.2, mask, documents], params: {dropout_p: $attn_pdrop, scale: $scale}}
      - &c_proj {id: c_proj, type: Conv1D, params: {out_features: $n_embd, std: $residual_std}}
      - {id: resid_dropout, type: Dropout, params: {p: $resid_pdrop}}
  MLP:
    tensor_parallel: {c_fc: columns, c_proj: rows}
    nodes:
      - {id: c_fc, type: Conv1D, params: {out_features: $n_inner}}
      - {id: act, type: Activation, params: {kind: $activation_function}}
      - *c_proj
      - {id: dropout, type: Dropout, params: {p: $resid_pdrop}}
  DecoderLayer:
    params: {scale: $attention_scale}
    inputs: *layer_inputs
    nodes:
      - {id: ln_1, type: LayerNorm, params: &eps {eps: $layer_norm_epsilon}}
      - {id: attn, type: Attention, inputs: [ln_1, mask, documents], params: {scale: $scale}}
      - {id: h, expr: x + attn}
      - {id: ln_2, type: LayerNorm, params: *eps}
      - {id: mlp, type: MLP}
      - expr: h + mlp
  Decoder:
    inputs: &inputs
      input_ids: {shape: [B, T], dtype: int64}
      attention_mask: &optional {shape: [B, T], dtype: int64, optional: true}
      position_ids: *optional
    init:
      "@Embedding.weight": &normal {name: normal, std: $init_std}
    tensor_parallel: {wte: rows}
    nodes:
      - {id: places, type: Positions, inputs: &passed [input_ids, attention_mask, position_ids]}
      - {id: wte, type: Embedding, inputs: input_ids, params: {num_embeddings: $vocab_size, embedding_dim: $n_embd}}
      - {id: wpe, type: Embedding, inputs: places.positions, params: {num_embeddings: $n_positions, embedding_dim: $n_embd}}
      - expr: wte + wpe
      - {id: drop, type: Dropout, params: {p: $embd_pdrop}}
      - id: h
        type: DecoderLayer
        repeat: $n_layer
        inputs: [drop, places.mask, places.documents]
        params: {scale: $(attention_scale / (index + 1) if scale_attn_by_inverse_layer_idx else attention_scale)}
      - {id: ln_f, type: LayerNorm, params: *eps}
    outputs: {last_hidden_state: ln_f}
  CausalLM:
    inputs: *inputs
    init: {lm_head.weight: *normal}
    tensor_parallel: {lm_head: gathered_columns}
    nodes:
      - &model {id: transformer, type: Decoder, inputs: *passed}
      - id: lm_head
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("transformer.wte.weight" if tie_word_embeddings else None)'}
    outputs: {logits: lm_head}
  SequenceClassifier:
    inputs: *inputs
    nodes:
      - *model
      - {id: pooled, type: LastToken, inputs: [transformer, input_ids, attention_mask]}
      - {id: score, type: Linear, params: {out_features: $num_labels, bias: false}, init: {weight: *normal}}
    outputs: {logits: score}
  TokenClassifier:
    inputs: *inputs
    nodes:
      - *model
      - {id: dropout, type: Dropout, params: {p: $classifier_dropout}}
      - {id: classifier, type: Linear, params: {out_features: $num_labels}, init: &head {weight: *normal, bias: zeros}}
    outputs: {logits: classifier}
  QuestionAnswerer:
    inputs: *inputs
    nodes:
      - *model
      - {id: qa_outputs, type: Linear, params: {out_features: 2}, init: *head}
      - {id: span, expr: "unbind(qa_outputs, -1)"}
    outputs: {start_logits: span.0, end_logits: span.1}
key_rules:
  - {ignore: "**.attn.bias"}
  - {ignore: "**.attn.masked_bias"}
  - {optional_prefix: transformer}
