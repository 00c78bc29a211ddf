modelkiln: 1
doc: RoBERTa. It is BERT with other heads, and positions that count up from pad_token_id.
family:
  model_type: roberta
  extends: [bert]
  architectures:
    RobertaModel: Encoder
    RobertaForMaskedLM: MaskedLM
    RobertaForCausalLM: MaskedLM
    RobertaForSequenceClassification: SequenceClassifier
    RobertaForTokenClassification: TokenClassifier
    RobertaForQuestionAnswering: QuestionAnswerer
    RobertaForMultipleChoice: MultipleChoice
    BertModel: null
    BertForMaskedLM: null
    BertLMHeadModel: null
    BertForPreTraining: null
    BertForNextSentencePrediction: null
    BertForSequenceClassification: null
    BertForTokenClassification: null
    BertForQuestionAnswering: null
    BertForMultipleChoice: null
  fields:
    vocab_size: 50265
    pad_token_id: 1
params:
  positions_skip_padding: true
blocks:
  LMHead:
    nodes:
      - {id: bias, type: Parameter, params: {shape: [$vocab_size]}}
      - {id: dense, type: Linear, inputs: x, params: {out_features: $hidden_size}}
      - {id: act, type: GELU}
      - {id: layer_norm, type: LayerNorm, params: {eps: $layer_norm_eps}}
      - {id: decoder, type: Linear, params: {out_features: $vocab_size}, tie: {bias: '$("bias" if tie_word_embeddings else None)'}}
  MaskedLM:
    <<: &model
      inputs:
        input_ids: {shape: [B, T], dtype: int64}
        attention_mask: &optional {shape: [B, T], dtype: int64, optional: true}
        token_type_ids: *optional
      init: &init
        "@Linear.weight": {name: normal, std: $(initializer_range or 0.02)}
        "@Linear.bias": zeros
    nodes:
      - &unpooled
        id: roberta
        type: Encoder
        inputs: &passed [input_ids, attention_mask, token_type_ids]
        params: {add_pooling_layer: false}
      - id: lm_head
        type: LMHead
        tie: {decoder.weight: '$("roberta.embeddings.word_embeddings.weight" if tie_word_embeddings else None)'}
    outputs: {logits: lm_head}
  SequenceClassifier:
    <<: *model
    nodes:
      - *unpooled
      - {id: first, expr: "roberta[:, 0]"}
      - {id: classifier, type: ClassificationHead, params: {p: $classifier_dropout}}
    outputs: {logits: classifier}
  TokenClassifier:
    <<: *model
    nodes:
      - *unpooled
      - {id: dropout, type: Dropout, params: {p: $classifier_dropout}}
      - {id: classifier, type: Linear, params: {out_features: $num_labels}}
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
      token_type_ids: &optional_choices {shape: [B, C, T], dtype: int64, optional: true}
      attention_mask: *optional_choices
    init: *init
    nodes:
      - {id: rows, type: Choices, inputs: *passed}
      - {id: roberta, type: Encoder, inputs: [rows.ids, rows.mask, rows.types]}
      - {id: dropout, type: Dropout, inputs: roberta.pooler_output, params: {p: $hidden_dropout_prob}}
      - {id: classifier, type: Linear, params: {out_features: 1}}
      - {id: scores, expr: "reshape(classifier, [B, C])"}
    outputs: {logits: scores}
key_rules:
  - {optional_prefix: roberta}
  - {allow_unused: lm_head.*}
