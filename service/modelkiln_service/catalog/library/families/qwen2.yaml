modelkiln: 1
doc: Qwen 1.5, 2 and 2.5. Queries, keys and values have biases, and the last layers may have a sliding window.
family:
  model_type: qwen2
  extends: [decoder]
  architectures:
    Qwen2ForCausalLM: CausalLM
    Qwen2Model: Decoder
    Qwen2ForSequenceClassification: SequenceClassifier
    Qwen2ForTokenClassification: TokenClassifier
    Qwen2ForQuestionAnswering: LegacyQuestionAnswerer
  fields:
    vocab_size: 151936
    intermediate_size: 22016
    num_key_value_heads: {type: int, default: 32, if_null: $num_attention_heads}
    max_position_embeddings: 32768
    use_sliding_window: false
    sliding_window: {type: int, default: 4096, optional: true}
    max_window_layers: 28
    layer_types:
      type: list
      default: $(["full_attention"] * (num_hidden_layers - sliding_layers) + ["sliding_attention"] * sliding_layers)
      values: [full_attention, sliding_attention]
      derived: true
  fixed:
    use_mrope: [false]
  requires:
    use_sliding_window or "sliding_attention" not in layer_types:
      layer_types has sliding_attention, which needs use_sliding_window
params:
  attention_bias: true
  o_proj_bias: false
  sliding_layers: >-
    $(max(num_hidden_layers - max(max_window_layers, 0), 0) if use_sliding_window and sliding_window is not None else 0)
