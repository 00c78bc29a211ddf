# A top-k mixture of experts, with its balancing loss.
modelkiln: 1
params: {n: 4, k: 2}
inputs: {x: {shape: [B, T, 8]}}
nodes:
  - {id: router, type: Linear, params: {out_features: $n}}
  - id: top
    expr: topk(router, k, dim=-1)
  - id: gates
    expr: scatter(zeros_like(router), -1, top.indices, softmax(top.values, -1))
  - {id: experts, type: swiglu, inputs: x, repeat: $n, chain: false, params: {hidden_dim: 16}}
  - id: y
    expr: einsum("bte,ebtd->btd", gates, stack(experts[:]))
  - id: aux
    expr: n * sum(mean(softmax(router, -1), (0, 1)) * mean(float(one_hot(top.indices, n)), (0, 1, 2)))
outputs: {y: y, aux: aux}
