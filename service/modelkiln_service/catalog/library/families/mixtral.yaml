modelkiln: 1
doc: Mixtral, which is Mistral with a mixture of experts in every layer.
family:
  model_type: mixtral
  extends: [experts]
  architectures:
    MixtralForCausalLM: CausalLM
    MixtralModel: Decoder
    MixtralForSequenceClassification: SequenceClassifier
    MixtralForTokenClassification: TokenClassifier
    MixtralForQuestionAnswering: QuestionAnswerer
  fields:
    intermediate_size: 14336
    num_key_value_heads: {type: int, default: 8, if_null: $num_attention_heads}
    max_position_embeddings: 131072
    rms_norm_eps: 1e-5
    rope_theta: {default: 1000000.0, from: [rope_scaling.rope_theta, rope_parameters.rope_theta, rope_theta]}
    sliding_window: {type: int, optional: true}
    num_local_experts: {default: 8, from: [num_experts, num_local_experts]}
    num_experts_per_tok: 2
    router_jitter_noise: 0.0
params:
  num_experts: $num_local_experts
  moe_intermediate_size: $intermediate_size
  norm_topk_prob: true
  mlp_types: $(["MoE"] * num_hidden_layers)
  gate_up_keys: ["**.experts.{e}.w1.weight", "**.experts.{e}.w3.weight"]
  down_keys: "**.experts.{e}.w2.weight"
key_rules:
  - {from: "**.block_sparse_moe.**", to: "**.mlp.**"}
