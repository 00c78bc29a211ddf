modelkiln: 1
doc: DistilBERT. It has BERT's layers under other names, and no token types or pooler.
family:
  model_type: distilbert
  extends: [encoder]
  architectures:
    DistilBertModel: Encoder
    DistilBertForMaskedLM: MaskedLM
    DistilBertForSequenceClassification: SequenceClassifier
    DistilBertForTokenClassification: TokenClassifier
    DistilBertForQuestionAnswering: QuestionAnswerer
    DistilBertForMultipleChoice: MultipleChoice
  fields:
    vocab_size: 30522
    dim: {default: 768, from: [hidden_size, dim]}
    n_layers: {default: 6, from: [num_hidden_layers, n_layers]}
    n_heads: {default: 12, from: [num_attention_heads, n_heads]}
    hidden_dim: 3072
    activation: {default: gelu, values: $activations}
    dropout: 0.1
    attention_dropout: 0.1
    qa_dropout: 0.1
    seq_classif_dropout: 0.2
    max_position_embeddings: 512
    sinusoidal_pos_embds: false
    initializer_range: 0.02
    pad_token_id: {type: int, default: 0, optional: true}
    tie_word_embeddings: true
  ignored: [tie_weights_]
  requires:
    dim % n_heads == 0: dim must be a multiple of n_heads
params:
  init_std: $(initializer_range or 0.02)
  sinusoids:
    type: dict
    default:
      name: formula
      let:
        angle: outer(arange(shape[0], dtype=float64), 10000 ** (arange(dim, dtype=float64) // 2 * -2 / dim))
      expr: where(arange(dim) % 2 == 0, sin(angle), cos(angle))
blocks:
  Embeddings:
    inputs: {input_ids: {shape: [B, T]}}
    nodes:
      - {id: word_embeddings, type: Embedding, params: {num_embeddings: $vocab_size, embedding_dim: $dim, padding_idx: $pad_token_id}}
      - expr: arange(T)
      - id: position_embeddings
        type: Embedding
        params: {num_embeddings: $max_position_embeddings, embedding_dim: $dim}
        init: {weight: '$(sinusoids if sinusoidal_pos_embds else {"name": "normal", "std": init_std})'}
      - expr: word_embeddings + position_embeddings
      - {id: LayerNorm, type: LayerNorm, params: &eps {eps: 1e-12}}
      - &dropout {id: drop, type: Dropout, params: {p: $dropout}}
  Attention:
    inputs: &layer_inputs {x: {}, mask: {optional: true}}
    tensor_parallel: {q_lin: columns, k_lin: columns, v_lin: columns, out_lin: rows}
    nodes:
      - {id: q_lin, type: Linear, inputs: x, params: &hidden {out_features: $dim}}
      - {id: k_lin, type: Linear, inputs: x, params: *hidden}
      - {id: v_lin, type: Linear, inputs: x, params: *hidden}
      - {id: attend, type: Attend, inputs: [q_lin, k_lin, v_lin, mask], params: {heads: $n_heads, dropout_p: $attention_dropout}}
      - {id: out_lin, type: Linear, params: *hidden}
  FFN:
    tensor_parallel: {lin1: columns, lin2: rows}
    nodes:
      - {id: lin1, type: Linear, params: {out_features: $hidden_dim}}
      - &act {id: act, type: Activation, params: {kind: $activation}}
      - {id: lin2, type: Linear, params: *hidden}
      - *dropout
  EncoderLayer:
    inputs: *layer_inputs
    nodes:
      - {id: attention, type: Attention, inputs: [x, mask]}
      - expr: attention + x
      - {id: sa_layer_norm, type: LayerNorm, params: *eps}
      - {id: ffn, type: FFN}
      - expr: ffn + sa_layer_norm
      - {id: output_layer_norm, type: LayerNorm, params: *eps}
  Encoder:
    <<: &model
      inputs:
        input_ids: {shape: [B, T], dtype: int64}
        attention_mask: {shape: [B, T], dtype: int64, optional: true}
      init: &init
        "@Embedding.weight": &normal {name: normal, std: $init_std}
        "@Linear.weight": *normal
        "@Linear.bias": zeros
    nodes:
      - {id: embeddings, type: Embeddings}
      - {id: transformer/layer, type: EncoderLayer, repeat: $n_layers, inputs: [embeddings, attention_mask]}
    outputs: {last_hidden_state: transformer/layer}
  MaskedLM:
    <<: *model
    nodes:
      - &encoder {id: distilbert, type: Encoder, inputs: [input_ids, attention_mask]}
      - {id: vocab_transform, type: Linear, params: *hidden}
      - *act
      - {id: vocab_layer_norm, type: LayerNorm, params: *eps}
      - id: vocab_projector
        type: Linear
        params: {out_features: $vocab_size}
        tie: {weight: '$("distilbert.embeddings.word_embeddings.weight" if tie_word_embeddings else None)'}
    outputs: {logits: vocab_projector}
  SequenceClassifier:
    <<: *model
    nodes:
      - *encoder
      - &first {id: first, expr: "distilbert[:, 0]"}
      - &pre_classifier {id: pre_classifier, type: Linear, params: *hidden}
      - &pooled {id: pooled, expr: "dropout(relu(pre_classifier), seq_classif_dropout)"}
      - &classifier {id: classifier, type: Linear, params: {out_features: $num_labels}}
    outputs: {logits: classifier}
  TokenClassifier:
    <<: *model
    nodes: [*encoder, *dropout, *classifier]
    outputs: {logits: classifier}
  QuestionAnswerer:
    <<: *model
    nodes:
      - *encoder
      - {id: drop, type: Dropout, params: {p: $qa_dropout}}
      - {id: qa_outputs, type: Linear, params: {out_features: $num_labels}}
      - {id: span, type: Span}
    outputs: {start_logits: span.start_logits, end_logits: span.end_logits}
  MultipleChoice:
    inputs:
      input_ids: {shape: [B, C, T], dtype: int64}
      attention_mask: {shape: [B, C, T], dtype: int64, optional: true}
    init: *init
    nodes:
      - {id: rows, type: Choices, inputs: [input_ids, attention_mask]}
      - {id: distilbert, type: Encoder, inputs: [rows.ids, rows.mask]}
      - *first
      - *pre_classifier
      - *pooled
      - {id: classifier, type: Linear, params: {out_features: 1}}
      - {id: scores, expr: "reshape(classifier, [B, C])"}
    outputs: {logits: scores}
key_rules:
  - {optional_prefix: distilbert}
  - {allow_unused: [vocab_*, pre_classifier.*, classifier.*, qa_outputs.*]}
