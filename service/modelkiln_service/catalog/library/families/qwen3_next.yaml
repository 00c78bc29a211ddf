modelkiln: 1
doc: Qwen3-Next, a hybrid of gated delta nets and attention, with routed experts and a gated shared one.
family:
  model_type: qwen3_next
  extends: [hybrid, experts]
  architectures:
    Qwen3NextForCausalLM: CausalLM
    Qwen3NextModel: Decoder
    Qwen3NextForSequenceClassification: SequenceClassifier
    Qwen3NextForTokenClassification: TokenClassifier
    Qwen3NextForQuestionAnswering: LegacyQuestionAnswerer
  fields:
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 48
    num_key_value_heads: 2
    num_experts: 512
    num_experts_per_tok: 10
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    norm_topk_prob: true
    decoder_sparse_step: 1
  requires:
    shared_expert_intermediate_size >= 0: shared_expert_intermediate_size must not be negative
params:
  fused_in_proj: true
blocks:
  MoE:
    nodes:
      - {id: gate, type: Router}
      - {id: experts, type: Experts, inputs: [x, gate.chosen, gate.weights]}
      - id: shared_expert
        type: $("MLP" if shared_expert_intermediate_size else "EmptyMLP")
        inputs: x
        params: {width: $shared_expert_intermediate_size}
      - {id: shared_expert_gate, type: Linear, inputs: x, params: {out_features: 1, bias: false}}
      - expr: experts + sigmoid(shared_expert_gate) * shared_expert
