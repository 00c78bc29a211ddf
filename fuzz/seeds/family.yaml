modelkiln: 1
family:
  model_type: seed
  extends: [llama]
  architectures: {SeedModel: Scaled, LlamaModel: null}
  fields:
    scale: 2.0
    kind: {type: str, default: a, from: [options.kind, kind], values: [a, b], if_null: b}
    width: {type: int, default: $(2 * hidden_size), derived: true}
  fixed: {flavour: [plain]}
  ignored: [comment]
  requires:
    scale > 0: scale must be positive
params: {twice: $(2 * scale)}
blocks:
  Scaled:
    inputs: {x: {shape: [B, $width]}}
    nodes:
      - {id: fc, type: Linear, params: {out_features: 2}}
      - expr: fc * twice
key_rules:
  - {from: "old.*", to: "fc.*", when: $(kind == "a")}
