# Every key of the notation, in one valid model.
modelkiln: 1
name: everything
doc: "Uses each key: at least once"
metadata: {owner: {team: vision}, tags: [a, "on", "1e-5", 1e-5]}
x-linear: &linear {type: Linear, params: {out_features: $width}}
params:
  width: 8
  depth: {type: int, default: 2, doc: Copies of the residual block.}
  extra: null
  sizes: [B, T, 8]
  table: {default: {a: 1}}
  norm: {role: norm, default: layernorm, optional: true}
inputs:
  x: {shape: [B, T, 8], dtype: float32}
  mask: {shape: [B, T], dtype: bool, optional: true}
blocks:
  Residual:
    params: {scale: {type: float}}
    inputs:
      x: [..., D]
    nodes:
      - {<<: *linear, id: fc, init: {weight: {name: normal, std: 0.02}, bias: zeros}}
      - {id: gain, type: Parameter, params: {shape: [$D]}, init: ones}
      - expr: x + scale * gain * fc
    outputs:
      y: {value: expr_0, shape: [..., D], dtype: floating}
nodes:
  - {id: stem, type: Residual, params: {scale: 0.5}, repeat: $depth, doc: The trunk.}
  - {id: heads, type: Twice, repeat: 2, chain: false}
  - expr: sum(stack(heads[:], 0), 0)
  - {id: norm, type: $norm, when: $(depth > 1), expect: [B, T, 8]}
  - {id: attend, type: MultiheadAttention, inputs: [norm, {key: x, value: x}], params: {num_heads: 2, batch_first: true}}
  - {id: halves, type: Split, params: {split_size_or_sections: 4, dim: -1}, outputs: [left, right]}
  - {id: a, type: Linear, inputs: halves.left, params: {out_features: 4}, share: both}
  - {id: b, type: Linear, inputs: {input: halves.right}, params: {out_features: 4}, share: both}
  - {id: c, type: Linear, params: {out_features: 4}, tie: {weight: a.weight}, expect: {dtype: floating}}
outputs: {first: a, second: c}
init: {"@Linear.bias": zeros}
libraries:
  - blocks:
      Twice:
        nodes:
          - expr: 2 * x
overrides: {depth: 3}
