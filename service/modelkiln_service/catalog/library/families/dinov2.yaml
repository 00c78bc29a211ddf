modelkiln: 1
doc: DINOv2, a vision transformer with scaled branches, which takes images of any size.
family:
  model_type: dinov2
  extends: [vision]
  architectures:
    Dinov2Model: Encoder
    Dinov2ForImageClassification: ImageClassifier
  fields:
    patch_size: {type: any, default: 14}
    layer_norm_eps: 1e-6
    mlp_ratio: 4.0
    use_swiglu_ffn: false
    layerscale_value: 1.0
    drop_path_rate: 0.0
    use_mask_token: true
  # Only Dinov2Backbone reads these.
  ignored: [out_features, out_indices, stage_names, apply_layernorm, reshape_hidden_states]
params:
  side: $(int(sqrt(num_patches)))
  intermediate_size: $(int(hidden_size * mlp_ratio))
blocks:
  ResizedPositions:
    doc: The positions of an image's patches, interpolated from the square of learned ones. The class token's comes first.
    inputs: {table: {}, pixels: {shape: [B, _, H, W]}}
    nodes:
      - {id: square, expr: "permute(unflatten(float(table[:, 1:]), 1, [side, side]), 0, 3, 1, 2)"}
      - {id: grid, expr: 'interpolate(square, [H // patch[0], W // patch[1]], mode="bicubic", align_corners=False)'}
      - {id: resized, expr: "cat([table[:, :1], type_as(transpose(flatten(grid, 2), 1, 2), table)], 1)"}
      - id: kept
        doc: transformers keeps the table for a square image with that many patches, whatever their shape.
        when: $(patch[0] != patch[1])
        expr: >-
          resized if H != W or size(resized, 1) != num_patches + 1
          else table[:, arange(size(resized, 1)) % (num_patches + 1)]
  SwiGLU:
    tensor_parallel: {gate_proj: columns, up_proj: columns, down_proj: rows}
    nodes:
      - {id: gate_proj, type: Linear, inputs: x, params: &wide {out_features: $((intermediate_size * 2 // 3 + 7) // 8 * 8)}}
      - {id: up_proj, type: Linear, inputs: x, params: *wide}
      - expr: silu(gate_proj) * up_proj
      - {id: down_proj, type: Linear, params: {out_features: $hidden_size}}
  LayerScale:
    nodes:
      - {id: lambda1, type: Parameter, params: {shape: [$hidden_size]}, init: $layerscale_value}
      - expr: x * lambda1
  EncoderLayer:
    nodes:
      - {id: norm1, type: LayerNorm, params: &eps {eps: $layer_norm_eps}}
      - {id: attention, type: Attention}
      - {id: layer_scale1, type: LayerScale}
      - {id: h, expr: "x + drop_path(layer_scale1, drop_path_rate)"}
      - {id: norm2, type: LayerNorm, params: *eps}
      - {id: mlp, type: '$("SwiGLU" if use_swiglu_ffn else "MLP")'}
      - {id: layer_scale2, type: LayerScale}
      - expr: h + drop_path(layer_scale2, drop_path_rate)
  Encoder:
    <<: &model
      inputs:
        pixel_values: {shape: [B, $num_channels, H, W]}
      init:
        "@Conv2d.weight": &truncated {name: truncated_normal, std: $initializer_range}
        "@Linear.weight": *truncated
        "**.bias": zeros
    nodes:
      - id: embeddings
        type: Embeddings
        params:
          mask_token_shape: $([1, hidden_size] if use_mask_token else None)
          positions_type: $("ResizedPositions" if side * side == num_patches else "FixedPositions")
      - {id: encoder/layer, type: EncoderLayer, repeat: $num_hidden_layers}
      - {id: layernorm, type: LayerNorm, params: *eps}
      - {id: pooled, expr: "layernorm[:, 0]"}
    outputs: {last_hidden_state: layernorm, pooler_output: pooled}
  ImageClassifier:
    <<: *model
    nodes:
      - {id: dinov2, type: Encoder}
      - expr: cat([dinov2.pooler_output, mean(dinov2[:, 1:], 1)], 1)
      - {id: classifier, type: Linear, params: {out_features: $num_labels}, when: $(num_labels > 0)}
    outputs: {logits: classifier}
key_rules:
  - {from: "**.mlp.weights_in.*", to: ["**.mlp.gate_proj.*", "**.mlp.up_proj.*"], steps: [{split: 0}]}
  - {from: "**.mlp.weights_out.*", to: "**.mlp.down_proj.*"}
  - {optional_prefix: dinov2}
