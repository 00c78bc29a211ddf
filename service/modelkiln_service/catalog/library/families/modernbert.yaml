modelkiln: 1
doc: ModernBERT, with norms before the layers, gated MLPs, rotary positions, and local attention in most layers.
family:
  model_type: modernbert
  extends: [encoder]
  architectures:
    ModernBertModel: Encoder
    ModernBertForMaskedLM: MaskedLM
    ModernBertForSequenceClassification: SequenceClassifier
    ModernBertForTokenClassification: TokenClassifier
    ModernBertForQuestionAnswering: QuestionAnswerer
    ModernBertForMultipleChoice: MultipleChoice
  fields:
    vocab_size: 50368
    hidden_size: 768
    intermediate_size: 1152
    num_hidden_layers: 22
    num_attention_heads: 12
    hidden_activation: {default: gelu, values: $activations}
    norm_eps: 1e-5
    norm_bias: false
    attention_bias: false
    mlp_bias: false
    decoder_bias: true
    attention_dropout: 0.0
    embedding_dropout: 0.0
    mlp_dropout: 0.0
    local_attention: 128
    sliding_window: {type: int, default: $(local_attention // 2), derived: true}
    global_attn_every_n_layers: 3
    layer_types:
      type: list
      default: >-
        $(((["full_attention"] + ["sliding_attention"] * (global_attn_every_n_layers - 1))
        * (num_hidden_layers // global_attn_every_n_layers + 1))[:num_hidden_layers])
      values: [full_attention, sliding_attention]
      derived: true
    max_position_embeddings: 8192
    global_rope_theta:
      default: 160000.0
      from: [rope_scaling.rope_theta, rope_parameters.full_attention.rope_theta, global_rope_theta]
    local_rope_theta:
      default: 10000.0
      if_null: $global_rope_theta
      from: [rope_scaling.rope_theta, rope_parameters.sliding_attention.rope_theta, local_rope_theta]
    global_rope_type:
      default: default
      from: [rope_scaling.rope_type, rope_parameters.full_attention.rope_type, rope_parameters.full_attention.type]
      values: &rope_types [default, linear, dynamic, llama3, yarn, longrope]
    local_rope_type:
      default: default
      from: [rope_scaling.rope_type, rope_parameters.sliding_attention.rope_type, rope_parameters.sliding_attention.type]
      values: *rope_types
    global_rope_scaling: {type: dict, optional: true, from: [rope_scaling, rope_parameters.full_attention]}
    local_rope_scaling: {type: dict, optional: true, from: [rope_scaling, rope_parameters.sliding_attention]}
    # transformers 4 obeys this spelling, and 5 does not.
    legacy_rope_type: {type: str, optional: true, from: [rope_scaling.type], values: [$global_rope_type]}
    classifier_pooling: {default: cls, values: [cls, mean]}
    classifier_activation: {default: gelu, values: $activations}
    classifier_bias: false
    classifier_dropout: 0.0
    initializer_range: 0.02
    initializer_cutoff_factor: {default: 2.0, if_null: 3.0}
    pad_token_id: {type: int, default: 50283, optional: true}
    tie_word_embeddings: true
    head_dim: {type: int, default: $(hidden_size // num_attention_heads), derived: true}
  fixed:
    is_causal: [false]
    causal_mask: [false]
    partial_rotary_factor: [1.0]
    original_max_position_embeddings: []
  ignored: [
    deterministic_flash_attn, reference_compile, repad_logits_with_grad, sparse_prediction, sparse_pred_ignore_index,
    layer_norm_eps, position_embedding_type,
  ]
  requires:
    pad_token_id is None or pad_token_id < vocab_size: pad_token_id must be below vocab_size
    head_dim * num_attention_heads == hidden_size: hidden_size must be num_attention_heads times head_dim
    len(layer_types) == num_hidden_layers: layer_types must have one entry for each layer
params:
  in_bound: $(initializer_cutoff_factor * initializer_range)
  out_std: $(initializer_range / sqrt(2 * num_hidden_layers))
  out_bound: $(initializer_cutoff_factor * out_std)
  head_std: $(initializer_range if tie_word_embeddings else out_std)
  head_bound: $(initializer_cutoff_factor * head_std)
  classifier_bound: $(initializer_cutoff_factor / sqrt(hidden_size))
blocks:
  Rotary:
    params: {theta: {type: float}, rope_type: {type: str}, scaling: {type: dict, optional: true}}
    inputs: {positions: {}}
    nodes:
      - id: tables
        expr: >-
          rope_tables(positions, head_dim, theta, None if rope_type == "default"
          else (scaling or {}) | {"rope_type": rope_type, "max_position_embeddings": max_position_embeddings})
    outputs: {cos: tables.cos, sin: tables.sin}
  Attention:
    params: {is_local: false}
    inputs: {x: {}, cos: {}, sin: {}, mask: {optional: true}}
    tensor_parallel: {Wqkv: {style: columns, parts: 3}, Wo: rows}
    nodes:
      - id: Wqkv
        type: Linear
        params: {out_features: $(3 * hidden_size), bias: $attention_bias}
        init: {weight: &in {name: truncated_normal, std: $initializer_range, a: $(-in_bound), b: $in_bound}}
      - {id: qkv, expr: "unbind(permute(unflatten(Wqkv, -1, [3, -1, head_dim]), 2, 0, 3, 1, 4))", outputs: [q, k, v]}
      - id: attended
        expr: >-
          attention(rope(qkv.q, cos, sin), rope(qkv.k, cos, sin), qkv.v, mask, attention_dropout,
          window=sliding_window + 1 if is_local else None)
      - expr: flatten(transpose(attended, 1, 2), 2)
      - id: Wo
        type: Linear
        params: {out_features: $hidden_size, bias: $attention_bias}
        init: &out {weight: {name: truncated_normal, std: $out_std, a: $(-out_bound), b: $out_bound}}
      - {id: out_drop, type: Dropout, params: {p: $attention_dropout}}
  MLP:
    tensor_parallel: {Wi: {style: columns, parts: 2}, Wo: rows}
    nodes:
      - {id: Wi, type: Linear, params: {out_features: $(2 * intermediate_size), bias: $mlp_bias}, init: {weight: *in}}
      - {id: halves, expr: "chunk(Wi, 2, -1)"}
      - {id: act, type: Activation, inputs: halves.0, params: {kind: $hidden_activation}}
      - expr: act * halves.1
      - {id: drop, type: Dropout, params: {p: $mlp_dropout}}
      - {id: Wo, type: Linear, params: {out_features: $hidden_size, bias: $mlp_bias}, init: *out}
  EncoderLayer:
    params: {is_first: false, is_local: false}
    inputs: {x: {}, global_cos: {}, global_sin: {}, local_cos: {}, local_sin: {}, mask: {optional: true}}
    nodes:
      - {id: attn_norm, type: LayerNorm, params: &norm {eps: $norm_eps, bias: $norm_bias}, when: $(not is_first)}
      - {id: cos, expr: local_cos if is_local else global_cos}
      - {id: sin, expr: local_sin if is_local else global_sin}
      - {id: attn, type: Attention, inputs: [attn_norm, cos, sin, mask], params: {is_local: $is_local}}
      - {id: h, expr: x + attn}
      - {id: mlp_norm, type: LayerNorm, params: *norm}
      - {id: mlp, type: MLP}
      - expr: h + mlp
  Encoder:
    <<: &model
      inputs:
        input_ids: {shape: [B, T], dtype: int64}
        attention_mask: {shape: [B, T], dtype: int64, optional: true}
      init: &init {"@Linear.bias": zeros}
    nodes:
      - id: embeddings/tok_embeddings
        type: Embedding
        params: {num_embeddings: $vocab_size, embedding_dim: $hidden_size}
        init: {weight: *in}
      # Padding gets no gradient. padding_idx would also seed its row with zeros, which ModernBERT does not.
      - inputs: {vectors: embeddings/tok_embeddings}
        expr: where(input_ids[..., None] == pad_token_id % vocab_size, detach(vectors), vectors)
        when: $(pad_token_id is not None)
      - {id: embeddings/norm, type: LayerNorm, params: *norm}
      - {id: embeddings/drop, type: Dropout, params: {p: $embedding_dropout}}
      - {id: mask, expr: "None if attention_mask is None else attention_mask[:, None, None, :] != 0"}
      - {id: positions, expr: "arange(T)[None]"}
      - id: global_rope
        type: Rotary
        params: {theta: $global_rope_theta, rope_type: $global_rope_type, scaling: $global_rope_scaling}
      - id: local_rope
        type: Rotary
        inputs: positions
        params: {theta: $local_rope_theta, rope_type: $local_rope_type, scaling: $local_rope_scaling}
      - id: layers
        type: EncoderLayer
        repeat: $num_hidden_layers
        inputs: [embeddings/drop, global_rope.cos, global_rope.sin, local_rope.cos, local_rope.sin, mask]
        params: {is_first: $(index == 0), is_local: '$(layer_types[index] == "sliding_attention")'}
      - {id: final_norm, type: LayerNorm, params: *norm}
    outputs: {last_hidden_state: final_norm}
  PredictionHead:
    nodes:
      - {id: dense, type: Linear, params: {out_features: $hidden_size, bias: $classifier_bias}, init: *out}
      - {id: act, type: Activation, params: {kind: $classifier_activation}}
      - {id: norm, type: LayerNorm, params: *norm}
  Pool:
    doc: The mean of a row's tokens, or its first position. With `skips_padding`, that is the first that the mask keeps.
    params: {skips_padding: false}
    inputs: {x: {shape: [B, T, D]}, mask: {optional: true}}
    nodes:
      - expr: >-
          (mean(x, 1) if mask is None else sum(x * mask[..., None], 1) / sum(mask, 1, keepdim=True))
          if classifier_pooling == "mean"
          else x[arange(B), argmax(mask, 1)] if skips_padding and mask is not None else x[:, 0]
  MaskedLM:
    <<: *model
    init: {<<: *init, decoder.weight: {name: truncated_normal, std: $head_std, a: $(-head_bound), b: $head_bound}}
    nodes:
      - &encoder {id: model, type: Encoder, inputs: [input_ids, attention_mask]}
      - &head {id: head, type: PredictionHead}
      - id: decoder
        type: Linear
        params: {out_features: $vocab_size, bias: $decoder_bias}
        tie: {weight: '$("model.embeddings.tok_embeddings.weight" if tie_word_embeddings else None)'}
    outputs: {logits: decoder}
  SequenceClassifier:
    <<: *model
    nodes:
      - *encoder
      - {id: pool, type: Pool, inputs: [model, attention_mask]}
      - *head
      - &drop {id: drop, type: Dropout, params: {p: $classifier_dropout}}
      - &classifier
        id: classifier
        type: Linear
        params: {out_features: $num_labels}
        init: {weight: {name: truncated_normal, std: $(hidden_size ** -0.5), a: $(-classifier_bound), b: $classifier_bound}}
    outputs: {logits: classifier}
  TokenClassifier:
    <<: *model
    nodes: [*encoder, *head, *drop, *classifier]
    outputs: {logits: classifier}
  QuestionAnswerer:
    <<: *model
    nodes: [*encoder, *head, *drop, *classifier, {id: span, type: Span}]
    outputs: {start_logits: span.start_logits, end_logits: span.end_logits}
  MultipleChoice:
    inputs:
      input_ids: {shape: [B, C, T], dtype: int64}
      attention_mask: {shape: [B, C, T], dtype: int64, optional: true}
    init: *init
    nodes:
      - {id: rows, type: Choices, inputs: [input_ids, attention_mask]}
      - {id: model, type: Encoder, inputs: [rows.ids, rows.mask]}
      - {id: pool, type: Pool, inputs: [model, rows.mask], params: {skips_padding: true}}
      - *head
      - *drop
      - {<<: *classifier, params: {out_features: 1}}
      - {id: scores, expr: "reshape(classifier, [B, C])"}
    outputs: {logits: scores}
key_rules:
  - {optional_prefix: model}
  - {allow_unused: [head.*, decoder.*, classifier.*]}
