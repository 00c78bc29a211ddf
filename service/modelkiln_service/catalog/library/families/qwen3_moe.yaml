modelkiln: 1
doc: Qwen3 with mixtures of experts, in every layer or in some.
family:
  model_type: qwen3_moe
  extends: [experts]
  architectures:
    Qwen3MoeForCausalLM: CausalLM
    Qwen3MoeModel: Decoder
    Qwen3MoeForSequenceClassification: SequenceClassifier
    Qwen3MoeForTokenClassification: TokenClassifier
    Qwen3MoeForQuestionAnswering: LegacyQuestionAnswerer
  fields:
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 24
    num_key_value_heads: 4
    max_position_embeddings: 32768
    attention_bias: false
    use_sliding_window: false
    sliding_window: {type: int, default: 4096, optional: true}
    num_experts: {default: 128, from: [num_local_experts, num_experts]}
    moe_intermediate_size: 768
    norm_topk_prob: false
    decoder_sparse_step: 1
    mlp_only_layers: []
  fixed:
    qkv_bias: [false]
    use_qk_norm: [true]
    shared_expert_intermediate_size: [0]
  # All layers have the window, or none.
  ignored: [max_window_layers]
params:
  qk_norm: true
  layer_types: >-
    $(["sliding_attention" if use_sliding_window and sliding_window is not None else "full_attention"] * num_hidden_layers)
