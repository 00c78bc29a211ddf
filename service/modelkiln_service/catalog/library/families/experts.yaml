modelkiln: 1
doc: A decoder whose feed-forwards are dropless mixtures of experts. The module stacks the experts, and files hold each by itself.
family:
  extends: [decoder]
  fields:
    num_experts_per_tok: 8
  # These concern only the load-balancing loss.
  ignored: [output_router_logits, router_aux_loss_coef]
  requires:
    decoder_sparse_step > 0: decoder_sparse_step must be at least 1
    0 < num_experts_per_tok <= num_experts or "MoE" not in mlp_types:
      num_experts_per_tok must be from 1 to the number of experts
params:
  router_jitter_noise: 0.0
  decoder_sparse_step: 1
  mlp_types: >-
    $(((["MLP"] * min(decoder_sparse_step - 1, num_hidden_layers) + ["MoE" if num_experts > 0 else "MLP"])
    * (num_hidden_layers // decoder_sparse_step + 1))[:num_hidden_layers])
  gate_up_keys: ["**.experts.{e}.gate_proj.weight", "**.experts.{e}.up_proj.weight"]
  down_keys: "**.experts.{e}.down_proj.weight"
blocks:
  Router:
    doc: Each token's experts, and their weights.
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$num_experts, $hidden_size]}, init: &normal {name: normal, std: $init_std}}
      - {id: top, expr: "topk(softmax(linear(x, weight), -1, dtype=float32), num_experts_per_tok)"}
      - {id: shares, expr: "top.values / sum(top.values, -1, True) if norm_topk_prob else top.values"}
    outputs: {chosen: top.indices, weights: shares}
  Experts:
    inputs: {x: {}, chosen: {}, weights: {}}
    tensor_parallel: {gate_up_proj: experts, down_proj: experts}
    nodes:
      - {id: gate_up_proj, type: Parameter, params: {shape: [$num_experts, $(2 * moe_intermediate_size), $hidden_size]}, init: *normal}
      - {id: down_proj, type: Parameter, params: {shape: [$num_experts, $hidden_size, $moe_intermediate_size]}, init: *normal}
      - {id: routed, expr: "dispatch(x, chosen, num_experts)"}
      - id: hidden
        expr: chunk(grouped_mm(routed.rows, transpose(gate_up_proj, 1, 2), routed.offs), 2, -1)
        outputs: [gate, up]
      - {id: act_fn, type: Activation, inputs: hidden.gate, params: {kind: $activation}}
      - {id: results, expr: "grouped_mm(act_fn * hidden.up, transpose(down_proj, 1, 2), routed.offs)"}
      - expr: combine(results, routed.slots, weights)
  EmptyMLP:
    doc: An MLP of width 0, which gives zero. Its tensors are empty, and checkpoints have them all the same.
    params: {width: 0}
    nodes:
      - {id: gate_proj/weight, type: Parameter, params: &wide {shape: [$width, $hidden_size], allow_empty: true}}
      - {id: up_proj/weight, type: Parameter, params: *wide}
      - {id: down_proj/weight, type: Parameter, params: {shape: [$hidden_size, $width], allow_empty: true}}
      - {inputs: {gate: gate_proj/weight, up: up_proj/weight, down: down_proj/weight}, expr: sum(gate) + sum(up) + sum(down)}
  MoE:
    nodes:
      - id: jittered
        expr: x * (1 - router_jitter_noise + 2 * router_jitter_noise * rand_like(x)) if training else x
        when: $(router_jitter_noise > 0)
      - {id: gate, type: Router}
      - {id: experts, type: Experts, inputs: [jittered, gate.chosen, gate.weights]}
key_rules:
  - {from: $gate_up_keys, to: "**.experts.gate_up_proj", steps: [{stack: e}, {concatenate: 1}]}
  - {from: $down_keys, to: "**.experts.down_proj", steps: [{stack: e}]}
