modelkiln: 1
doc: Qwen3, which normalises each head's queries and keys.
family:
  model_type: qwen3
  extends: [qwen2]
  architectures:
    Qwen3ForCausalLM: CausalLM
    Qwen3Model: Decoder
    Qwen3ForSequenceClassification: SequenceClassifier
    Qwen3ForTokenClassification: TokenClassifier
    Qwen3ForQuestionAnswering: LegacyQuestionAnswerer
    Qwen2ForCausalLM: null
    Qwen2Model: null
    Qwen2ForSequenceClassification: null
    Qwen2ForTokenClassification: null
    Qwen2ForQuestionAnswering: null
  fields:
    head_dim: 128
    attention_bias: false
params:
  o_proj_bias: $attention_bias
  qk_norm: true
