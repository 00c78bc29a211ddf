# LoRA for any spec. Freeze the model, and put the block in the place of some of its Linear layers:
#   modelkiln compile llama --library lora.yaml --set trainable=false --set '**.q_proj.type=LoRA' --set '**.q_proj.rank=4'
# The base keeps its keys and its seeded weights, so its checkpoint loads with `--weights FILE --partial`.
blocks:
  LoRA:
    doc: A frozen Linear, plus a trained update of low rank that starts as zero.
    params:
      in_features: {type: int, default: $D}
      out_features: {type: int}
      bias: true
      rank: 8
      alpha: {type: float, default: $rank, doc: The update is scaled by alpha / rank.}
      dropout: {type: float, default: 0.0, doc: Of the update's input.}
    inputs:
      x: {shape: [..., D]}
    trainable: {"**": false, lora_*: true}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$out_features, $in_features], in_features: $in_features}}
      - {id: bias, type: Parameter, when: $bias, params: {shape: [$out_features], in_features: $in_features}}
      - {id: dropped, expr: "dropout(x, dropout) if dropout else x"}
      - id: lora_A
        type: Linear
        params: {in_features: $in_features, out_features: $rank, bias: false}
        init: {weight: {name: uniform, a: $(-fan_in ** -0.5), b: $(fan_in ** -0.5)}}
      - {id: lora_B, type: Linear, params: {out_features: $out_features, bias: false}, init: {weight: zeros}}
      - expr: linear(x, weight, bias) + lora_B * (alpha / rank)
