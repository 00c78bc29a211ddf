modelkiln: 1
doc: Whisper, an encoder of log-mel spectrograms and a decoder of text.
family:
  model_type: whisper
  extends: [encoder]
  architectures:
    WhisperForConditionalGeneration: ConditionalGenerator
    WhisperModel: EncoderDecoder
    WhisperForCausalLM: CausalLM
    WhisperForAudioClassification: AudioClassifier
  fields:
    vocab_size: 51865
    num_mel_bins: 80
    d_model: {default: 384, from: [hidden_size, d_model]}
    encoder_layers: {default: 4, from: [num_hidden_layers, encoder_layers]}
    encoder_attention_heads: {default: 6, from: [num_attention_heads, num_key_value_heads, encoder_attention_heads]}
    encoder_ffn_dim: 1536
    encoder_layerdrop: 0.0
    decoder_layers: 4
    decoder_attention_heads: 6
    decoder_ffn_dim: 1536
    decoder_layerdrop: 0.0
    max_source_positions: 1500
    max_target_positions: 448
    activation_function: {default: gelu, values: $activations}
    dropout: 0.0
    attention_dropout: 0.0
    activation_dropout: 0.0
    init_std: {default: 0.02, from: [initializer_range, init_std]}
    pad_token_id: {type: int, default: 50256, optional: true}
    tie_word_embeddings: true
    use_weighted_layer_sum: false
    classifier_proj_size: 256
    apply_spec_augment: false
    mask_time_prob: 0.05
    mask_time_length: 10
    mask_time_min_masks: 2
    mask_feature_prob: 0.0
    mask_feature_length: 10
    mask_feature_min_masks: 0
  # transformers works out a scale from scale_embedding, and never applies it.
  ignored: [scale_embedding, median_filter_width]
  requires:
    d_model % encoder_attention_heads == 0: d_model must be a multiple of encoder_attention_heads
    d_model % decoder_attention_heads == 0: d_model must be a multiple of decoder_attention_heads
params:
  frames: $(2 * max_source_positions)
  has_encoder: true
  has_decoder: true
blocks:
  SpecAugment:
    doc: In training, zeroes about `prob` of an axis, in spans that start at different places and end within the mask.
    params: {axis: {type: int}, prob: {type: float}, span: {type: int}, min_spans: {type: int}}
    inputs: {x: {shape: [B, _, _]}, mask: {optional: true}}
    nodes:
      - {id: length, expr: "full([B, 1], size(x, axis), dtype=int64) if mask is None else sum(mask, 1, keepdim=True)"}
      - {id: count, expr: "clamp_min(long(prob * length / span + rand([], dtype=float32)), min_spans)"}
      - {id: places, expr: "arange(size(x, axis))"}
      - {id: fits, expr: places + span <= length}
      - {id: rank, expr: "argsort(argsort(rand([B, size(x, axis)], dtype=float32) - 2 * fits))"}
      - {id: begun, expr: "cumsum(fits & (rank < clamp_max(count, size(x, axis) // span)), 1)"}
      - {id: covered, expr: "begun > pad(begun, [span, 0])[:, :-span]"}
      - expr: masked_fill(x, unsqueeze(covered, 3 - axis), 0) if training else x
  Attention:
    params: {heads: {type: int}, causal: false}
    inputs: {x: {}, memory: {}, mask: {optional: true}}
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, out_proj: rows}
    nodes:
      - {id: k_proj, type: Linear, inputs: memory, params: {out_features: $d_model, bias: false}}
      - {id: v_proj, type: Linear, inputs: memory, params: &hidden {out_features: $d_model}}
      - {id: q_proj, type: Linear, inputs: x, params: *hidden}
      - id: attend
        type: Attend
        inputs: [q_proj, k_proj, v_proj, mask]
        params: {heads: $heads, dropout_p: $attention_dropout, causal: $causal}
      - {id: out_proj, type: Linear, params: *hidden}
  LayerDrop:
    doc: In training, gives a layer's input in place of its result, with probability `p`.
    params: {p: {type: float}}
    inputs: {result: {}, x: {}}
    nodes:
      - expr: where(rand([], dtype=float32) < p, x, result) if training else result
  EncoderLayer:
    tensor_parallel: {fc1: columns, fc2: rows}
    nodes:
      - &self_attn_norm {id: self_attn_layer_norm, type: LayerNorm}
      - id: self_attn
        type: Attention
        inputs: [self_attn_layer_norm, self_attn_layer_norm]
        params: {heads: $encoder_attention_heads}
      - {id: h, expr: "x + dropout(self_attn, dropout)"}
      - &final_norm {id: final_layer_norm, type: LayerNorm}
      - {id: fc1, type: Linear, params: {out_features: $encoder_ffn_dim}}
      - &act {id: act, type: Activation, params: {kind: $activation_function}}
      - &act_drop {id: act_drop, type: Dropout, params: {p: $activation_dropout}}
      - &fc2 {id: fc2, type: Linear, params: *hidden}
      - &y {id: y, expr: "h + dropout(fc2, dropout)"}
      - {id: finite, expr: "clamp(y, -64504, 64504) if model_dtype == float16 else y"}
      - {id: skip, type: LayerDrop, inputs: [finite, x], params: {p: $encoder_layerdrop}, when: $(encoder_layerdrop > 0)}
  DecoderLayer:
    inputs: {x: {}, memory: {optional: true}, mask: {optional: true}}
    tensor_parallel: {fc1: columns, fc2: rows}
    nodes:
      - *self_attn_norm
      - id: self_attn
        type: Attention
        inputs: [self_attn_layer_norm, self_attn_layer_norm, mask]
        params: {heads: $decoder_attention_heads, causal: true}
      - {id: attended, expr: "x + dropout(self_attn, dropout)"}
      - {id: encoder_attn_layer_norm, type: LayerNorm}
      # With no memory, the layer runs on a stand-in, and its result is not used.
      - {id: source, expr: "expand(x[:, :1], [-1, max_source_positions, -1]) if memory is None else memory"}
      - {id: encoder_attn, type: Attention, inputs: [encoder_attn_layer_norm, source], params: {heads: $decoder_attention_heads}}
      - {id: h, expr: "attended if memory is None else attended + dropout(encoder_attn, dropout)"}
      - *final_norm
      - {id: fc1, type: Linear, params: {out_features: $decoder_ffn_dim}}
      - *act
      - *act_drop
      - *fc2
      - *y
      - {id: skip, type: LayerDrop, inputs: [y, x], params: {p: $decoder_layerdrop}, when: $(decoder_layerdrop > 0)}
  Encoder:
    params: {stacks_states: false}
    init: {"@Conv1d.weight": &normal {name: normal, std: $init_std}}
    nodes:
      - {id: conv1, type: Conv1d, params: {out_channels: $d_model, kernel_size: 3, padding: 1}}
      - expr: gelu(conv1)
      - {id: conv2, type: Conv1d, params: {out_channels: $d_model, kernel_size: 3, stride: 2, padding: 1}}
      - expr: arange(size(conv2, 2))
      - id: embed_positions
        type: Embedding
        params: {num_embeddings: $max_source_positions, embedding_dim: $d_model}
        trainable: false
        init:
          weight:
            name: formula
            let:
              angle: outer(arange(shape[0]), exp(-log(10000) / (d_model // 2 - 1) * arange(d_model // 2)))
            expr: cat([sin(angle), cos(angle)], 1)
      - {id: embedded, expr: "dropout(transpose(gelu(conv2), 1, 2) + embed_positions, dropout)"}
      - {id: layers, type: EncoderLayer, repeat: $encoder_layers}
      - &layer_norm {id: layer_norm, type: LayerNorm}
      - {id: states, expr: "stack([embedded] + layers[:][:-1] + [layer_norm], -1) if stacks_states else layer_norm"}
  Decoder:
    inputs: {ids: {shape: [B, T]}, memory: {optional: true}, mask: {optional: true}}
    nodes:
      - {id: embed_tokens, type: Embedding, params: {num_embeddings: $vocab_size, embedding_dim: $d_model, padding_idx: $pad_token_id}}
      - expr: arange(T)
      - {id: embed_positions, type: Embedding, params: {num_embeddings: $max_target_positions, embedding_dim: $d_model}}
      - {id: embedded, expr: "dropout(embed_tokens + embed_positions, dropout)"}
      - {id: layers, type: DecoderLayer, repeat: $decoder_layers, inputs: [embedded, memory, mask]}
      - *layer_norm
  EncoderDecoder:
    <<: &model
      inputs:
        input_features: &features {shape: [B, $num_mel_bins, $frames]}
        attention_mask: {shape: [B, $frames], dtype: int64, optional: true}
        decoder_input_ids: &ids {shape: [B, T], dtype: int64}
        decoder_attention_mask: &mask {shape: [B, T], dtype: int64, optional: true}
      init: &init
        "@Embedding.weight": *normal
        "@Linear.weight": *normal
        "**.bias": zeros
    nodes:
      - id: mask_time
        type: SpecAugment
        inputs: [input_features, attention_mask]
        params: {axis: 2, prob: $mask_time_prob, span: $mask_time_length, min_spans: $mask_time_min_masks}
        when: $(apply_spec_augment and mask_time_prob > 0)
      - id: mask_features
        type: SpecAugment
        params: {axis: 1, prob: $mask_feature_prob, span: $mask_feature_length, min_spans: $mask_feature_min_masks}
        when: $(apply_spec_augment and mask_feature_prob > 0)
      - {id: encoder, type: Encoder}
      - {id: decoder, type: Decoder, inputs: [decoder_input_ids, encoder, decoder_attention_mask]}
    outputs: {last_hidden_state: decoder}
  ConditionalGenerator:
    <<: *model
    nodes:
      - {id: model, type: EncoderDecoder, inputs: [input_features, attention_mask, decoder_input_ids, decoder_attention_mask]}
      - &proj_out
        id: proj_out
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("model.decoder.embed_tokens.weight" if tie_word_embeddings else None)'}
    outputs: {logits: proj_out}
  CausalLM:
    params: {has_encoder: false}
    inputs: {input_ids: *ids, attention_mask: *mask, encoder_outputs: {shape: [B, $max_source_positions, $d_model], optional: true}}
    init: *init
    nodes:
      - {id: model/decoder, type: Decoder, inputs: [input_ids, encoder_outputs, attention_mask]}
      - *proj_out
    outputs: {logits: proj_out}
  AudioClassifier:
    params: {has_decoder: false}
    inputs: {input_features: *features}
    init: *init
    nodes:
      - id: layer_weights
        type: Parameter
        params: {shape: [$(encoder_layers + 1)]}
        init: $(1 / (encoder_layers + 1))
        when: $use_weighted_layer_sum
      - {id: encoder, type: Encoder, inputs: input_features, params: {stacks_states: $use_weighted_layer_sum}}
      - {expr: "encoder @ softmax(layer_weights, 0)", when: $use_weighted_layer_sum}
      - {id: projector, type: Linear, params: {out_features: $classifier_proj_size}}
      - expr: mean(projector, 1)
      - {id: classifier, type: Linear, params: {out_features: $num_labels}}
    outputs: {logits: classifier}
key_rules:
  - {optional_prefix: model}
  - {allow_unused: [proj_out.weight, projector.*, classifier.*, layer_weights]}
  - {allow_unused: encoder.*, when: $(not has_encoder)}
  - {allow_unused: decoder.*, when: $(not has_decoder)}
