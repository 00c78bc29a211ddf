modelkiln: 1
name: actor_critic
doc: Shared dense layers, with one head for the logits of the actions and one for the value of the state.
params:
  observation_dim: 8
  actions: 4
  hidden_dims: [64, 64]
  actor: {role: mlp, default: linear}
  critic: {role: mlp, default: linear}
  activation: {role: activation, default: tanh}
inputs:
  observation: {shape: [B, $observation_dim]}
nodes:
  - {id: trunk, type: Dense, repeat: $(len(hidden_dims)), params: {width: "$(hidden_dims[index])"}}
  - {id: policy, type: $actor, inputs: trunk, params: {out_dim: $actions}}
  - {id: estimate, type: $critic, inputs: trunk, params: {out_dim: 1}}
  - {id: scalar, expr: "squeeze(estimate, -1)"}
outputs:
  logits: {value: policy, shape: [B, $actions]}
  value: {value: scalar, shape: [B]}
blocks:
  Dense:
    params: {width: {type: int}}
    nodes:
      - {id: linear, type: Linear, params: {out_features: $width}}
      - {id: activate, type: $activation}
