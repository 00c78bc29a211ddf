modelkiln: 1
doc: T5 and Flan-T5, encoder-decoders whose attention has a learned bias for each range of distances.
family:
  model_type: t5
  extends: [encoder]
  architectures:
    T5ForConditionalGeneration: ConditionalGenerator
    T5WithLMHeadModel: ConditionalGenerator
    T5Model: EncoderDecoder
    T5EncoderModel: EncoderOnly
    T5ForSequenceClassification: SequenceClassifier
    T5ForTokenClassification: TokenClassifier
    T5ForQuestionAnswering: QuestionAnswerer
  fields:
    vocab_size: 32128
    d_model: {default: 512, from: [hidden_size, d_model]}
    d_kv: {default: 64, from: [head_dim, d_kv]}
    d_ff: 2048
    num_layers: {default: 6, from: [num_hidden_layers, num_layers]}
    num_decoder_layers: {type: int, default: $num_layers}
    num_heads: {default: 8, from: [num_attention_heads, num_heads]}
    relative_attention_num_buckets: 32
    relative_attention_max_distance: 128
    feed_forward_proj: relu
    is_gated_act: {type: bool, default: '$(feed_forward_proj[:6] == "gated-")', derived: true}
    dense_act_fn:
      type: str
      default: >-
        $("gelu_new" if feed_forward_proj == "gated-gelu"
        else feed_forward_proj[6:] if feed_forward_proj[:6] == "gated-" else feed_forward_proj)
      derived: true
    dropout_rate: 0.1
    classifier_dropout: 0.0
    layer_norm_epsilon: 1e-6
    initializer_factor: 1.0
    tie_word_embeddings: true
    scale_decoder_outputs: {type: bool, default: $tie_word_embeddings}
    pad_token_id: 0
    eos_token_id: {type: any, default: 1}
    decoder_start_token_id: {type: int, default: $pad_token_id}
    is_decoder: false
  ignored: [n_positions]
  requires:
    dense_act_fn in activations: feed_forward_proj, or dense_act_fn, names an activation that the family does not support
    not is_decoder or architecture not in ["T5EncoderModel", "T5ForTokenClassification"]:
      is_decoder must be false in a model that has only the encoder
    relative_attention_num_buckets >= 4: relative_attention_num_buckets must be at least 4
    relative_attention_max_distance > relative_attention_num_buckets // 2:
      relative_attention_max_distance must be more than half of relative_attention_num_buckets
params:
  has_decoder: true
blocks:
  Norm:
    doc: An RMSNorm whose input may be wider than the model's dtype.
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$d_model]}, init: $initializer_factor}
      - expr: weight * type_as(rms_norm(x, [d_model], eps=layer_norm_epsilon), weight)
  PositionBias:
    doc: The bias of each query and key, and -inf at padding. Near distances have a bucket each, and far ones share by their logarithm.
    params:
      causal: false
      buckets: $(relative_attention_num_buckets // (1 if causal else 2))
      near: $(buckets // 2)
    inputs: {x: {shape: [B, T, D]}, mask: {optional: true}}
    tensor_parallel: {weight: {style: split, axis: 1}}
    nodes:
      - id: weight
        type: Parameter
        params: {shape: [$relative_attention_num_buckets, $num_heads]}
        init: &by_width {name: normal, std: $(initializer_factor * d_model ** -0.5)}
      - {id: ahead, expr: "arange(T)[None] - arange(T)[:, None]"}
      - {id: distance, expr: "clamp_min(-ahead, 0) if causal else abs(ahead)"}
      - id: far
        expr: >-
          near + long(log(float(clamp_min(distance, near)) / near) / log(relative_attention_max_distance / near)
          * (buckets - near))
      - {id: bucket, expr: "where(distance < near, distance, clamp_max(far, buckets - 1))"}
      - {id: bias, expr: "permute(embedding(bucket if causal else bucket + (ahead > 0) * buckets, weight), 2, 0, 1)[None]"}
      - expr: bias if mask is None else where(mask[:, None, None, :] != 0, bias, -inf)
  SelfAttention:
    doc: The first layer of a stack makes the bias, and hands it on.
    params: &layer_params {causal: false, is_first: false}
    inputs: &self_inputs {x: {}, bias: {optional: true}, mask: {optional: true}}
    tensor_parallel: {q: columns, k: columns, v: columns, o: rows}
    nodes:
      - &q
        id: q
        type: Linear
        inputs: x
        params: &inner {out_features: $(num_heads * d_kv), bias: false}
        init: {weight: {name: normal, std: $(initializer_factor * (d_model * d_kv) ** -0.5)}}
      - {id: k, type: Linear, inputs: x, params: *inner}
      - {id: v, type: Linear, inputs: x, params: *inner}
      - {id: relative_attention_bias, type: PositionBias, inputs: [x, mask], params: {causal: $causal}, when: $is_first}
      - {id: biases, expr: relative_attention_bias if is_first else bias}
      - id: attend
        type: Attend
        inputs: {q: q, k: k, v: v, bias: biases}
        params: {heads: $num_heads, dropout_p: $dropout_rate, scale: 1.0, causal: $causal}
      - &o {id: o, type: Linear, params: &outer {out_features: $d_model, bias: false}}
    outputs: {y: o, bias: biases}
  CrossAttention:
    inputs: {x: {}, memory: {}, mask: {optional: true}}
    tensor_parallel: {q: columns, k: columns, v: columns, o: rows}
    nodes:
      - *q
      - {id: k, type: Linear, inputs: memory, params: *inner}
      - {id: v, type: Linear, inputs: memory, params: *inner}
      - {id: attend, type: Attend, inputs: [q, k, v, mask], params: {heads: $num_heads, dropout_p: $dropout_rate, scale: 1.0}}
      - *o
  Dense:
    tensor_parallel: {wi: columns, wi_0: columns, wi_1: columns, wo: rows}
    nodes:
      - {id: wi, type: Linear, params: &wide {out_features: $d_ff, bias: false}, when: $(not is_gated_act)}
      - {id: wi_0, type: Linear, params: *wide, when: $is_gated_act}
      - {id: act, type: Activation, params: {kind: $dense_act_fn}}
      - {id: wi_1, type: Linear, inputs: x, params: *wide, when: $is_gated_act}
      - {id: hidden, expr: "dropout(act * wi_1 if is_gated_act else act, dropout_rate)"}
      # Trained models overflow float16 here, so the product is made smaller, and scaled back in float32.
      - expr: hidden / 64 if model_dtype == float16 else hidden
      - {id: wo, type: Linear, params: *outer}
      - expr: float(wo) * 64 if model_dtype == float16 else wo
  SelfAttentionLayer:
    params: *layer_params
    inputs: *self_inputs
    nodes:
      - &norm {id: layer_norm, type: Norm}
      - id: SelfAttention
        type: SelfAttention
        inputs: [layer_norm, bias, mask]
        params: {causal: $causal, is_first: $is_first}
      - {id: sum, expr: "x + dropout(SelfAttention, dropout_rate)"}
    outputs: {y: sum, bias: SelfAttention.bias}
  CrossAttentionLayer:
    inputs: {x: {}, memory: {}, mask: {optional: true}}
    nodes:
      - *norm
      - {id: EncDecAttention, type: CrossAttention, inputs: [layer_norm, memory, mask]}
      - expr: x + dropout(EncDecAttention, dropout_rate)
  DenseLayer:
    nodes:
      - *norm
      - {id: DenseReluDense, type: Dense}
      - expr: x + dropout(DenseReluDense, dropout_rate)
  EncoderBlock:
    params: {is_first: false}
    inputs: *self_inputs
    nodes:
      - {id: layer/0, type: SelfAttentionLayer, inputs: [x, bias, mask], params: {is_first: $is_first}}
      - {id: layer/1, type: DenseLayer}
    outputs: {y: layer/1, bias: layer/0.bias}
  DecoderBlock:
    params: {is_first: false}
    inputs: {x: {}, memory: {}, bias: {optional: true}, mask: {optional: true}, memory_mask: {optional: true}}
    nodes:
      - {id: layer/0, type: SelfAttentionLayer, inputs: [x, bias, mask], params: {is_first: $is_first, causal: true}}
      - {id: layer/1, type: CrossAttentionLayer, inputs: [layer/0, memory, memory_mask]}
      - {id: layer/2, type: DenseLayer}
    outputs: {y: layer/2, bias: layer/0.bias}
  Encoder:
    inputs: {ids: {}, mask: {optional: true}}
    init: &stack_init {"@Linear.weight": {name: normal, std: $(initializer_factor * fan_in ** -0.5)}}
    nodes:
      - &embed {id: embed_tokens, type: Embedding, params: &table {num_embeddings: $vocab_size, embedding_dim: $d_model}}
      - &embedded {id: embedded, expr: "dropout(float(embed_tokens) if model_dtype == float16 else embed_tokens, dropout_rate)"}
      - {id: block, type: EncoderBlock, repeat: $num_layers, inputs: {x: embedded, mask: mask}, params: {is_first: $(index == 0)}}
      - &final_norm {id: final_layer_norm, type: Norm}
      - &dropout {id: drop, type: Dropout, params: {p: $dropout_rate}}
  Decoder:
    inputs: {ids: {}, memory: {}, mask: {optional: true}, memory_mask: {optional: true}}
    init: *stack_init
    nodes:
      - *embed
      - *embedded
      - id: block
        type: DecoderBlock
        repeat: $num_decoder_layers
        inputs: {x: embedded, memory: memory, mask: mask, memory_mask: memory_mask}
        params: {is_first: $(index == 0)}
      - *final_norm
      - *dropout
  Shifted:
    doc: The decoder's tokens. By default they are the encoder's, one step later.
    inputs: {input_ids: {}, given: {optional: true}}
    nodes:
      - expr: pad(input_ids[:, :-1], [1, 0], value=decoder_start_token_id) if given is None else given
  EncoderOnly:
    params: &no_decoder {has_decoder: false}
    inputs: &source
      input_ids: {shape: [B, S], dtype: int64}
      attention_mask: {shape: [B, S], dtype: int64, optional: true}
    nodes:
      - &shared {id: shared, type: Embedding, inputs: input_ids, params: *table, init: {weight: &unit {name: normal, std: $initializer_factor}}}
      - &encoder {id: encoder, type: Encoder, inputs: [input_ids, attention_mask], tie: &tied {embed_tokens.weight: shared.weight}}
    outputs: {last_hidden_state: encoder}
  EncoderDecoder:
    inputs: &source_and_target
      <<: *source
      decoder_input_ids: {shape: [B, T], dtype: int64}
      decoder_attention_mask: {shape: [B, T], dtype: int64, optional: true}
    nodes:
      - *shared
      - *encoder
      - &decoder {id: decoder, type: Decoder, inputs: [decoder_input_ids, encoder, decoder_attention_mask, attention_mask], tie: *tied}
    outputs: {last_hidden_state: decoder}
  ConditionalGenerator:
    inputs: *source_and_target
    init: {lm_head.weight: *unit}
    nodes:
      - *shared
      - *encoder
      - *decoder
      - {expr: decoder * d_model ** -0.5, when: $scale_decoder_outputs}
      - id: lm_head
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("shared.weight" if tie_word_embeddings else None)'}
    outputs: {logits: lm_head}
  SequenceClassifier:
    inputs: &source_twice
      <<: *source
      decoder_input_ids: {shape: [B, S], dtype: int64, optional: true}
      decoder_attention_mask: {shape: [B, S], dtype: int64, optional: true}
    nodes:
      - &target {id: target, type: Shifted, inputs: [input_ids, decoder_input_ids]}
      - {id: transformer, type: EncoderDecoder, inputs: [input_ids, attention_mask, target, decoder_attention_mask]}
      - {id: last_eos, expr: "transformer[arange(B), argmax(arange(S) * (input_ids == eos_token_id), 1)]"}
      - {id: classification_head, type: ClassificationHead, params: {p: $classifier_dropout}, init: {"*.weight": *by_width, "*.bias": zeros}}
    outputs: {logits: classification_head}
  TokenClassifier:
    params: *no_decoder
    inputs: *source
    nodes:
      - {id: transformer, type: EncoderOnly, inputs: [input_ids, attention_mask]}
      - {id: drop, type: Dropout, params: {p: $classifier_dropout}}
      - {id: classifier, type: Linear, params: {out_features: $num_labels}, init: {weight: *unit, bias: zeros}}
    outputs: {logits: classifier}
  QuestionAnswerer:
    inputs: *source_twice
    nodes:
      - *shared
      - *encoder
      - *target
      - {<<: *decoder, inputs: [target, encoder, decoder_attention_mask, attention_mask]}
      - {id: qa_outputs, type: Linear, params: {out_features: $num_labels}, init: {weight: *by_width, bias: zeros}}
      - {id: span, type: Span}
    outputs: {start_logits: span.start_logits, end_logits: span.end_logits}
key_rules:
  - {ignore: "**.decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"}
  - {optional_prefix: transformer}
  - {allow_unused: [lm_head.weight, classification_head.*, classifier.*, qa_outputs.*]}
  - {allow_unused: decoder.*, when: $(not has_decoder)}
