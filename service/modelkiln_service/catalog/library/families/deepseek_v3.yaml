modelkiln: 1
doc: DeepSeek-V3 and R1, with latent attention, shared experts, and routing that is limited to the best groups of experts.
family:
  model_type: deepseek_v3
  extends: [experts]
  architectures:
    DeepseekV3ForCausalLM: CausalLM
    DeepseekV3Model: Decoder
    DeepseekV3ForSequenceClassification: SequenceClassifier
    DeepseekV3ForTokenClassification: TokenClassifier
  fields:
    vocab_size: 129280
    hidden_size: 7168
    intermediate_size: 18432
    num_hidden_layers: 61
    num_attention_heads: 128
    max_position_embeddings: 4096
    attention_bias: false
    q_lora_rank: {type: int, default: 1536, optional: true}
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    head_dim: {type: int, default: $qk_rope_head_dim, derived: true}
    qk_head_dim: {type: int, default: $(qk_nope_head_dim + qk_rope_head_dim), derived: true}
    rope_interleave: {default: true, if_null: false}
    first_k_dense_replace: 3
    moe_intermediate_size: 2048
    n_routed_experts: {default: 256, from: [num_local_experts, n_routed_experts]}
    n_shared_experts: 1
    n_group: {default: 8, if_null: 1}
    topk_group: {default: 4, if_null: $n_group}
    norm_topk_prob: {default: true, if_null: false}
    routed_scaling_factor: 2.5
  # DeepSeek's own code has other routers, which transformers lacks.
  fixed:
    topk_method: [noaux_tc]
    scoring_func: [sigmoid]
    moe_layer_freq: [1]
  # Every head has its own keys. Multi-token prediction is no part of the model.
  ignored: [num_key_value_heads, num_nextn_predict_layers, num_mtp_layers, aux_loss_alpha, seq_aux, ep_size, pretraining_tp]
  requires:
    head_dim == qk_rope_head_dim: head_dim must be qk_rope_head_dim
    qk_head_dim == qk_nope_head_dim + qk_rope_head_dim: qk_head_dim must be qk_nope_head_dim + qk_rope_head_dim
    q_lora_rank is None or q_lora_rank > 0: q_lora_rank must be at least 1, or null for queries of full rank
    n_shared_experts >= 0: n_shared_experts must not be negative
    '"MoE" not in mlp_types or 0 < topk_group <= n_group': topk_group must be from 1 to n_group
    '"MoE" not in mlp_types or n_group > 0 and n_routed_experts % n_group == 0 and n_routed_experts >= 2 * n_group':
      n_group must divide n_routed_experts into groups of at least 2
params:
  num_experts: $n_routed_experts
  mlp_types: $((["MLP"] * min(first_k_dense_replace, num_hidden_layers) + ["MoE"] * num_hidden_layers)[:num_hidden_layers])
  mscale_all_dim: $(rope_options["mscale_all_dim"] if rope_options and "mscale_all_dim" in rope_options else 0)
  mscale: $(1 + 0.1 * mscale_all_dim * log(max(rope_options["factor"], 1)) if mscale_all_dim else 1)
  attention_scale: $(qk_head_dim ** -0.5 * mscale * mscale)
blocks:
  Attention:
    doc: Keys and values come from one narrow latent, and all heads share the rotary part of a key.
    params: {layer_type: full_attention, low_rank: $(q_lora_rank is not None)}
    inputs: {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {q_proj: columns, q_b_proj: columns, kv_b_proj: columns, o_proj: rows}
    nodes:
      - id: q_proj
        type: Linear
        params: &queries {out_features: $(num_attention_heads * qk_head_dim), bias: false}
        when: $(not low_rank)
      - {id: q_a_proj, type: Linear, params: {out_features: $q_lora_rank, bias: $attention_bias}, when: $low_rank}
      # The latents' norms do not follow rms_norm_eps.
      - {id: q_a_layernorm, type: RMSNorm, params: &eps {eps: 1e-6}, when: $low_rank}
      - {id: q_b_proj, type: Linear, params: *queries, when: $low_rank}
      - id: query
        expr: split(transpose(unflatten(q_b_proj, -1, [-1, qk_head_dim]), 1, 2), [qk_nope_head_dim, qk_rope_head_dim], -1)
        outputs: [plain, rotary]
      - {id: kv_a_proj_with_mqa, type: Linear, inputs: x, params: {out_features: $(kv_lora_rank + qk_rope_head_dim), bias: $attention_bias}}
      - {id: compressed, expr: "split(kv_a_proj_with_mqa, [kv_lora_rank, qk_rope_head_dim], -1)", outputs: [latent, rotary]}
      - {id: kv_a_layernorm, type: RMSNorm, inputs: compressed.latent, params: *eps}
      - {id: kv_b_proj, type: Linear, params: {out_features: $(num_attention_heads * (qk_nope_head_dim + v_head_dim)), bias: false}}
      - id: kv
        expr: >-
          split(transpose(unflatten(kv_b_proj, -1, [-1, qk_nope_head_dim + v_head_dim]), 1, 2),
          [qk_nope_head_dim, v_head_dim], -1)
        outputs: [plain, value]
      - {id: q, expr: "cat([query.plain, rope(query.rotary, cos, sin, rope_interleave)], -1)"}
      # Where the heads are split, this module sums the gradient of what they share.
      - {id: shared_key, type: Identity, inputs: compressed.rotary}
      - {id: k, expr: "cat([kv.plain, expand_as(rope(shared_key[:, None], cos, sin, rope_interleave), query.rotary)], -1)"}
      - {id: attend, type: Attend, inputs: [q, k, kv.value, mask, documents], params: {dropout_p: $attention_dropout, scale: $attention_scale}}
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size, bias: $attention_bias}}
  Router:
    doc: A bias steers the choice of experts, and not their weights. A group's score is the sum of its best two.
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$num_experts, $hidden_size], dtype: float32}, init: {name: normal, std: $init_std}}
      - {id: e_score_correction_bias, type: Buffer, params: {shape: [$num_experts], dtype: float32}, init: zeros}
      - {id: scores, expr: "sigmoid(linear(float(x), float(weight)))"}
      - {id: groups, expr: "unflatten(scores + e_score_correction_bias, -1, [n_group, -1])"}
      - {id: group_scores, expr: "sum(topk(groups, 2)[0], -1)"}
      - {id: is_kept, expr: "scatter(zeros_like(group_scores), -1, topk(group_scores, topk_group, sorted=False)[1], 1)"}
      - {id: top, expr: "topk(flatten(masked_fill(groups, is_kept[..., None] == 0, -inf), -2), num_experts_per_tok, sorted=False)"}
      - {id: picked, expr: "gather(scores, -1, top.indices)"}
      - {id: shares, expr: "(picked / (sum(picked, -1, True) + 1e-20) if norm_topk_prob else picked) * routed_scaling_factor"}
    outputs: {chosen: top.indices, weights: shares}
  MoE:
    nodes:
      - {id: gate, type: Router}
      - {id: experts, type: Experts, inputs: [x, gate.chosen, gate.weights]}
      - id: shared_experts
        type: $("MLP" if n_shared_experts else "EmptyMLP")
        inputs: x
        params: {width: $(n_shared_experts * moe_intermediate_size)}
      - expr: experts + shared_experts
key_rules:
  # The released checkpoints hold their layer for multi-token prediction after the 61 others.
  - {allow_unused: "**.layers.61.**"}
