modelkiln: 1
doc: BERT, with norms after the residuals and learned positions.
family:
  model_type: bert
  extends: [encoder]
  architectures:
    BertModel: Encoder
    BertForMaskedLM: MaskedLM
    BertLMHeadModel: MaskedLM
    BertForPreTraining: PreTraining
    BertForNextSentencePrediction: NextSentencePredictor
    BertForSequenceClassification: SequenceClassifier
    BertForTokenClassification: TokenClassifier
    BertForQuestionAnswering: QuestionAnswerer
    BertForMultipleChoice: MultipleChoice
  fields:
    vocab_size: 30522
    hidden_size: 768
    num_hidden_layers: 12
    num_attention_heads: 12
    intermediate_size: 3072
    hidden_act: {default: gelu, values: $activations}
    hidden_dropout_prob: 0.1
    attention_probs_dropout_prob: 0.1
    classifier_dropout: {type: float, default: $hidden_dropout_prob}
    max_position_embeddings: 512
    type_vocab_size: 2
    initializer_range: 0.02
    layer_norm_eps: 1e-12
    pad_token_id: {type: int, default: 0, optional: true}
    is_decoder: false
    tie_word_embeddings: true
  fixed:
    position_embedding_type: [absolute]
  # Google's multilingual and Chinese configs have these, which nothing reads.
  ignored: [directionality, pooler_fc_size, pooler_num_attention_heads, pooler_num_fc_layers, pooler_size_per_head, pooler_type]
  requires:
    hidden_size % num_attention_heads == 0: hidden_size must be a multiple of num_attention_heads
params:
  positions_skip_padding: false
blocks:
  Embeddings:
    inputs: {input_ids: {shape: [B, T]}, token_type_ids: {optional: true}}
    nodes:
      - id: word_embeddings
        type: Embedding
        params: {num_embeddings: $vocab_size, embedding_dim: $hidden_size, padding_idx: $pad_token_id}
      - expr: >-
          cumsum(input_ids != pad_token_id, 1) * (input_ids != pad_token_id) + pad_token_id
          if positions_skip_padding else arange(T)
      - id: position_embeddings
        type: Embedding
        params:
          num_embeddings: $max_position_embeddings
          embedding_dim: $hidden_size
          padding_idx: $(pad_token_id if positions_skip_padding else None)
      - expr: zeros_like(input_ids) if token_type_ids is None else token_type_ids
      - {id: token_type_embeddings, type: Embedding, params: {num_embeddings: $type_vocab_size, embedding_dim: $hidden_size}}
      - expr: word_embeddings + token_type_embeddings + position_embeddings
      - &norm {id: LayerNorm, type: LayerNorm, params: {eps: $layer_norm_eps}}
      - &dropout {id: dropout, type: Dropout, params: {p: $hidden_dropout_prob}}
  SelfAttention:
    inputs: &layer_inputs {x: {}, mask: {optional: true}}
    tensor_parallel: {query: columns, key: columns, value: columns}
    nodes:
      - {id: query, type: Linear, inputs: x, params: &hidden {out_features: $hidden_size}}
      - {id: key, type: Linear, inputs: x, params: *hidden}
      - {id: value, type: Linear, inputs: x, params: *hidden}
      - id: attend
        type: Attend
        inputs: [query, key, value, mask]
        params: {heads: $num_attention_heads, dropout_p: $attention_probs_dropout_prob, causal: $is_decoder}
  Output:
    inputs: {x: {}, residual: {}}
    tensor_parallel: {dense: rows}
    nodes:
      - &dense {id: dense, type: Linear, params: *hidden}
      - *dropout
      - expr: dropout + residual
      - *norm
  EncoderLayer:
    inputs: *layer_inputs
    tensor_parallel: {intermediate/dense: columns}
    nodes:
      - {id: attention/self, type: SelfAttention, inputs: [x, mask]}
      - {id: attention/output, type: Output, inputs: [attention/self, x]}
      - {id: intermediate/dense, type: Linear, params: {out_features: $intermediate_size}}
      - &act {id: act, type: Activation, params: {kind: $hidden_act}}
      - {id: output, type: Output, inputs: [act, attention/output]}
  Pooler:
    nodes:
      - expr: x[:, 0]
      - *dense
      - {id: activation, type: Tanh}
  Encoder:
    params: {add_pooling_layer: true}
    <<: &model
      inputs:
        input_ids: {shape: [B, T], dtype: int64}
        attention_mask: &optional {shape: [B, T], dtype: int64, optional: true}
        token_type_ids: *optional
      init: &init
        "@Embedding.weight": &normal {name: normal, std: $(initializer_range or 0.02)}
        "@Linear.weight": *normal
        "@Linear.bias": zeros
    nodes:
      - {id: embeddings, type: Embeddings, inputs: [input_ids, token_type_ids]}
      - {id: encoder/layer, type: EncoderLayer, repeat: $num_hidden_layers, inputs: [embeddings, attention_mask]}
      - {id: pooler, type: Pooler, when: $add_pooling_layer}
      - {id: pooled, expr: "pooler if add_pooling_layer else pooler[:, 0]"}
    outputs: {last_hidden_state: encoder/layer, pooler_output: pooled}
  Predictions:
    nodes:
      - {id: bias, type: Parameter, params: {shape: [$vocab_size]}}
      - {id: transform/dense, type: Linear, inputs: x, params: *hidden}
      - *act
      - {id: transform/LayerNorm, type: LayerNorm, params: {eps: $layer_norm_eps}}
      - {id: decoder, type: Linear, params: {out_features: $vocab_size}, tie: {bias: '$("bias" if tie_word_embeddings else None)'}}
  MaskedLM:
    <<: *model
    nodes:
      - &unpooled
        id: bert
        type: Encoder
        inputs: &passed [input_ids, attention_mask, token_type_ids]
        params: {add_pooling_layer: false}
      - &predictions
        id: cls/predictions
        type: Predictions
        tie: {decoder.weight: '$("bert.embeddings.word_embeddings.weight" if tie_word_embeddings else None)'}
    outputs: {logits: cls/predictions}
  PreTraining:
    <<: *model
    nodes:
      - &pooled {id: bert, type: Encoder, inputs: *passed}
      - *predictions
      - &next_sentence {id: cls/seq_relationship, type: Linear, inputs: bert.pooler_output, params: {out_features: 2}}
    outputs: {prediction_logits: cls/predictions, seq_relationship_logits: cls/seq_relationship}
  NextSentencePredictor:
    <<: *model
    nodes: [*pooled, *next_sentence]
    outputs: {logits: cls/seq_relationship}
  SequenceClassifier:
    <<: *model
    nodes:
      - *pooled
      - &pooled_dropout {id: dropout, type: Dropout, inputs: bert.pooler_output, params: {p: $classifier_dropout}}
      - &classifier {id: classifier, type: Linear, params: {out_features: $num_labels}}
    outputs: {logits: classifier}
  TokenClassifier:
    <<: *model
    nodes:
      - *unpooled
      - {id: dropout, type: Dropout, params: {p: $classifier_dropout}}
      - *classifier
    outputs: {logits: classifier}
  QuestionAnswerer:
    <<: *model
    nodes:
      - *unpooled
      - {id: qa_outputs, type: Linear, params: {out_features: $num_labels}}
      - {id: span, type: Span}
    outputs: {start_logits: span.start_logits, end_logits: span.end_logits}
  MultipleChoice:
    inputs:
      input_ids: {shape: [B, C, T], dtype: int64}
      attention_mask: &optional_choices {shape: [B, C, T], dtype: int64, optional: true}
      token_type_ids: *optional_choices
    init: *init
    nodes:
      - {id: rows, type: Choices, inputs: *passed}
      - {id: bert, type: Encoder, inputs: [rows.ids, rows.mask, rows.types]}
      - *pooled_dropout
      - {id: classifier, type: Linear, params: {out_features: 1}}
      - {id: scores, expr: "reshape(classifier, [B, C])"}
    outputs: {logits: scores}
key_rules:
  - {optional_prefix: bert}
  - {allow_unused: [pooler.dense.*, cls.*, classifier.*, qa_outputs.*]}
