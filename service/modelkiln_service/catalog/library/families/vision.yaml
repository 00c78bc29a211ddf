modelkiln: 1
doc: What vision transformers share. It has patches with learned positions, attention, and the MLP.
family:
  extends: [encoder]
  fields:
    hidden_size: 768
    num_hidden_layers: 12
    num_attention_heads: 12
    head_dim: {type: int, default: $(hidden_size // num_attention_heads), derived: true}
    hidden_act: {default: gelu, values: $activations}
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
    initializer_range: 0.02
    image_size: {type: any, default: 224}
    num_channels: 3
    qkv_bias: true
params:
  # A size is a number or a pair, and only a list times 0 is empty.
  image: $(image_size if image_size * 0 == [] else [image_size] * 2)
  patch: $(patch_size if patch_size * 0 == [] else [patch_size] * 2)
  num_patches: $((image[0] // patch[0]) * (image[1] // patch[1]))
blocks:
  Embeddings:
    params: {mask_token_shape: {type: list, optional: true}, positions_type: FixedPositions}
    inputs: {x: {shape: [B, ...]}, masked: {optional: true}}
    nodes:
      - id: cls_token
        type: Parameter
        params: {shape: [1, 1, $hidden_size]}
        init: &truncated {name: truncated_normal, std: $initializer_range}
      - {id: mask_token, type: Parameter, params: {shape: $mask_token_shape}, when: $(mask_token_shape is not None)}
      - {id: position_embeddings, type: Parameter, params: {shape: [1, $(num_patches + 1), $hidden_size]}, init: *truncated}
      - expr: type_as(x, cls_token)
      - {id: patch_embeddings/projection, type: Conv2d, params: {out_channels: $hidden_size, kernel_size: $patch, stride: $patch}}
      - {id: patches, inputs: {grid: patch_embeddings/projection}, expr: "transpose(flatten(grid, 2), 1, 2)"}
      - {id: shown, expr: "patches if masked is None else where(bool(masked)[..., None], mask_token, patches)"}
      - {id: positions, type: $positions_type, inputs: [position_embeddings, x]}
      - expr: cat([expand(cls_token, [B, -1, -1]), shown], 1) + positions
      - {id: dropout, type: Dropout, params: {p: $hidden_dropout_prob}}
  FixedPositions:
    inputs: {table: {}, pixels: {shape: [B, _, "$(image[0])", "$(image[1])"]}}
    nodes:
      - expr: table
  Attention:
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: &heads {out_features: $(num_attention_heads * head_dim), bias: $qkv_bias}}
      - {id: k_proj, type: Linear, inputs: x, params: *heads}
      - {id: v_proj, type: Linear, inputs: x, params: *heads}
      - id: attend
        type: Attend
        inputs: [q_proj, k_proj, v_proj]
        params: {heads: $num_attention_heads, dropout_p: $attention_probs_dropout_prob}
      - {id: o_proj, type: Linear, params: {out_features: $hidden_size}}
  MLP:
    tensor_parallel: {fc1: columns, fc2: rows}
    nodes:
      - {id: fc1, type: Linear, params: {out_features: $intermediate_size}}
      - {id: act, type: Activation, params: {kind: $hidden_act}}
      - {id: fc2, type: Linear, params: {out_features: $hidden_size}}
key_rules:
  - {from: "**.attention.attention.query.*", to: "**.attention.q_proj.*"}
  - {from: "**.attention.attention.key.*", to: "**.attention.k_proj.*"}
  - {from: "**.attention.attention.value.*", to: "**.attention.v_proj.*"}
  - {from: "**.attention.output.dense.*", to: "**.attention.o_proj.*"}
  - {allow_unused: [embeddings.mask_token, classifier.*]}
