modelkiln: 1
doc: Mistral, which is Llama with a sliding window. With layer_types, only some layers have the window.
family:
  model_type: mistral
  extends: [decoder]
  architectures:
    MistralForCausalLM: CausalLM
    MistralModel: Decoder
    MistralForSequenceClassification: SequenceClassifier
    MistralForTokenClassification: TokenClassifier
    MistralForQuestionAnswering: QuestionAnswerer
  fields:
    intermediate_size: 14336
    num_key_value_heads: {type: int, default: 8, if_null: $num_attention_heads}
    max_position_embeddings: 131072
    sliding_window: {type: int, default: 4096, optional: true}
    layer_types:
      type: list
      default: $(["full_attention" if sliding_window is None else "sliding_attention"] * num_hidden_layers)
      values: [full_attention, sliding_attention]
      derived: true
