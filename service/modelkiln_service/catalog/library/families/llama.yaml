modelkiln: 1
doc: Llama 1 to 3, and the many models in its layout, such as SmolLM2.
family:
  model_type: llama
  extends: [decoder]
  architectures:
    LlamaForCausalLM: CausalLM
    LlamaModel: Decoder
    LlamaForSequenceClassification: SequenceClassifier
    LlamaForTokenClassification: TokenClassifier
    LlamaForQuestionAnswering: LegacyQuestionAnswerer
  fields:
    attention_bias: false
    mlp_bias: false
  fixed:
    rope_interleaved: [false]
  ignored: [pretraining_tp, is_llama_config, max_sequence_length]
