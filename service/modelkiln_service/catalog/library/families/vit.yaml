modelkiln: 1
doc: The Vision Transformer.
family:
  model_type: vit
  extends: [vision]
  architectures:
    ViTModel: Encoder
    ViTForImageClassification: ImageClassifier
    ViTForMaskedImageModeling: MaskedImageModel
  fields:
    intermediate_size: 3072
    patch_size: {type: any, default: 16}
    layer_norm_eps: 1e-12
    pooler_output_size: {type: int, default: $hidden_size, derived: true}
    pooler_act: {default: tanh, values: $activations}
    encoder_stride: 16
blocks:
  EncoderLayer:
    nodes:
      - {id: layernorm_before, type: LayerNorm, params: &eps {eps: $layer_norm_eps}}
      - {id: attention, type: Attention}
      - {id: h, expr: "x + dropout(attention, hidden_dropout_prob)"}
      - {id: layernorm_after, type: LayerNorm, params: *eps}
      - {id: mlp, type: MLP}
      - expr: h + dropout(mlp, hidden_dropout_prob)
  Pooler:
    nodes:
      - expr: x[:, 0]
      - {id: dense, type: Linear, params: {out_features: $(pooler_output_size or hidden_size)}}
      - {id: activation, type: Activation, params: {kind: $pooler_act}}
  Encoder:
    params: {add_pooling_layer: true}
    <<: &model
      inputs:
        pixel_values: &pixels {shape: [B, $num_channels, "$(image[0])", "$(image[1])"]}
      init: &init
        "@Conv2d.weight": &normal {name: normal, std: $(initializer_range or 0.02)}
        "@Linear.weight": *normal
        "**.bias": zeros
    nodes:
      - {id: embeddings, type: Embeddings}
      - &layers {id: layers, type: EncoderLayer, repeat: $num_hidden_layers}
      - &layernorm {id: layernorm, type: LayerNorm, params: *eps}
      - {id: pooler, type: Pooler, when: $add_pooling_layer}
      - {id: pooled, expr: "pooler if add_pooling_layer else pooler[:, 0]"}
    outputs: {last_hidden_state: layernorm, pooler_output: pooled}
  ImageClassifier:
    <<: *model
    nodes:
      - {id: vit, type: Encoder, params: {add_pooling_layer: false}}
      - expr: vit[:, 0]
      - {id: classifier, type: Linear, params: {out_features: $num_labels}, when: $(num_labels > 0)}
    outputs: {logits: classifier}
  MaskedEncoder:
    inputs: {x: {}, masked: {optional: true}}
    nodes:
      - {id: embeddings, type: Embeddings, inputs: [x, masked], params: {mask_token_shape: [1, 1, $hidden_size]}}
      - *layers
      - *layernorm
  MaskedImageModel:
    inputs:
      pixel_values: *pixels
      bool_masked_pos: {shape: [B, $num_patches], dtype: bool, optional: true}
    init: *init
    nodes:
      - {id: vit, type: MaskedEncoder, inputs: [pixel_values, bool_masked_pos]}
      - expr: unflatten(transpose(vit[:, 1:], 1, 2), 2, [image[0] // patch[0], image[1] // patch[1]])
      - {id: decoder/0, type: Conv2d, params: {out_channels: $(encoder_stride ** 2 * num_channels), kernel_size: 1}}
      - {id: decoder/1, type: PixelShuffle, params: {upscale_factor: $encoder_stride}}
    outputs: {reconstruction: decoder/1}
key_rules:
  - {from: "**.encoder.layer.{i}.**", to: "**.layers.{i}.**"}
  - {from: "**.intermediate.dense.*", to: "**.mlp.fc1.*"}
  - {from: "**.output.dense.*", to: "**.mlp.fc2.*"}
  - {optional_prefix: vit}
  - {allow_unused: [pooler.dense.*, decoder.0.*]}
