modelkiln: 1
doc: gpt-oss, with attention sinks, a window in every other layer, and experts that have biases and a clamped gate.
family:
  model_type: gpt_oss
  extends: [decoder]
  architectures:
    GptOssForCausalLM: CausalLM
    GptOssModel: Decoder
    GptOssForSequenceClassification: SequenceClassifier
    GptOssForTokenClassification: TokenClassifier
  fields:
    vocab_size: 201088
    hidden_size: 2880
    intermediate_size: 2880
    num_hidden_layers: 36
    num_attention_heads: 64
    num_key_value_heads: {type: int, default: 8, if_null: $num_attention_heads}
    head_dim: {default: 64, if_null: $(hidden_size // num_attention_heads)}
    max_position_embeddings: 131072
    rms_norm_eps: 1e-5
    attention_bias: true
    sliding_window: {type: int, default: 128, optional: true}
    layer_types:
      type: list
      default: $((["sliding_attention", "full_attention"] * num_hidden_layers)[:num_hidden_layers])
      values: [full_attention, sliding_attention]
      derived: true
    num_local_experts: {default: 128, from: [num_experts, num_local_experts]}
    num_experts_per_tok: 4
    swiglu_alpha: 1.702
    swiglu_limit: 7.0
    rope_theta: {default: 150000.0, from: [rope_scaling.rope_theta, rope_parameters.rope_theta, rope_theta]}
    # A config with neither rope_scaling nor rope_parameters has the released models' YaRN.
    any_rope_parameter:
      type: any
      optional: true
      from: [
        rope_scaling.rope_type, rope_scaling.type, rope_scaling.rope_theta,
        rope_parameters.rope_type, rope_parameters.type, rope_parameters.rope_theta,
      ]
    rope_scaling: {type: dict, default: '$(released_yarn if any_rope_parameter is None else {})', from: [rope_scaling, rope_parameters]}
    rope_type:
      type: str
      default: $("yarn" if rope_scaling == released_yarn else "default")
      from: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type, rope_parameters.type]
      values: [default, linear, dynamic, llama3, yarn, longrope, proportional]
  # transformers reads none of the first three, and the others concern only the load-balancing loss.
  ignored: [hidden_act, experts_per_token, initial_context_length, output_router_logits, router_aux_loss_coef]
  requires:
    0 < num_experts_per_tok <= num_local_experts: num_experts_per_tok must be from 1 to the number of experts
params:
  released_yarn:
    default: {beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, original_max_position_embeddings: 4096, truncate: false}
  activation: silu
  attention_sinks: true
  norm_rounds_first: false
  num_experts: $num_local_experts
  mlp_types: $(["MoE"] * num_hidden_layers)
blocks:
  Experts:
    doc: Matrices have their inputs first, and the gate's features alternate with the others.
    inputs: {x: {}, chosen: {}, weights: {}}
    init: {"*_proj": &normal {name: normal, std: $init_std}, "*_bias": zeros}
    tensor_parallel: {"*_proj": experts, "*_bias": experts}
    nodes:
      - {id: gate_up_proj, type: Parameter, params: {shape: [$num_experts, $hidden_size, $(2 * intermediate_size)]}}
      - {id: gate_up_proj_bias, type: Parameter, params: {shape: [$num_experts, $(2 * intermediate_size)]}}
      - {id: down_proj, type: Parameter, params: {shape: [$num_experts, $intermediate_size, $hidden_size]}}
      - {id: down_proj_bias, type: Parameter, params: {shape: [$num_experts, $hidden_size]}}
      - {id: routed, expr: "dispatch(x, chosen, num_experts)"}
      - {id: hidden, expr: "grouped_mm(routed.rows, gate_up_proj, routed.offs, gate_up_proj_bias)"}
      - {id: gate, expr: "clamp(hidden[:, ::2], max=swiglu_limit)"}
      - {id: up, expr: "clamp(hidden[:, 1::2], -swiglu_limit, swiglu_limit)"}
      - {id: gated, expr: "(up + 1) * (gate * sigmoid(gate * swiglu_alpha))"}
      - expr: combine(grouped_mm(gated, down_proj, routed.offs, down_proj_bias), routed.slots, weights)
  MoE:
    nodes:
      - {id: router, type: Linear, params: {out_features: $num_experts}, init: {bias: *normal}}
      - {id: top, expr: "topk(router, num_experts_per_tok)"}
      - {id: shares, expr: "softmax(top.values, -1)"}
      - {id: experts, type: Experts, inputs: [x, top.indices, shares]}
