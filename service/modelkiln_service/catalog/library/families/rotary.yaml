modelkiln: 1
doc: Rotary positions, as transformers 4 writes them (rope_theta, rope_scaling) and as 5 does (rope_parameters).
family:
  fields:
    max_position_embeddings: 2048
    original_max_position_embeddings: {type: int, optional: true}
    rope_theta: {default: 10000.0, from: [rope_scaling.rope_theta, rope_parameters.rope_theta, rope_theta]}
    rope_type:
      default: default
      from: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type, rope_parameters.type]
      values: [default, linear, dynamic, llama3, yarn, longrope, proportional]
    partial_rotary_factor:
      default: 1.0
      from: [rope_scaling.partial_rotary_factor, rope_parameters.partial_rotary_factor, partial_rotary_factor]
    rope_scaling: {type: dict, optional: true, from: [rope_scaling, rope_parameters]}
  # Released configs have these beside YaRN's own keys, and transformers reads neither.
  ignored: [rope_scaling.finetuned, rope_scaling.attn_factor, rope_parameters.finetuned, rope_parameters.attn_factor]
  requires:
    rotary_dim + rotary_dim % 2 <= head_dim: head_dim must be even, and partial_rotary_factor at most 1
    partial_rotary or partial_rotary_factor == 1 or rope_type in ["default", "proportional"]:
      partial_rotary_factor must be 1 with this rope_type, since the model rotates whole heads
    rotary_dim % 2 == 0 or rope_type in ["default", "linear", "llama3"]:
      this rope_type needs head_dim * partial_rotary_factor to be even
params:
  partial_rotary: false
  rotary_dim: $(int(head_dim * partial_rotary_factor) if partial_rotary and rope_type != "proportional" else head_dim)
  rope_overrides: >-
    $({"original_max_position_embeddings": original_max_position_embeddings} if original_max_position_embeddings else {})
  rope_options: >-
    $(None if rope_type == "default" else (rope_scaling or {})
    | {"rope_type": rope_type, "max_position_embeddings": max_position_embeddings}
    | ({"partial_rotary_factor": partial_rotary_factor} if rope_type == "proportional" else {}) | rope_overrides)
blocks:
  Rotary:
    doc: The cosines and sines of the positions. An odd rotary_dim turns one more feature, at its own frequencies.
    params:
      width: $(rotary_dim + rotary_dim % 2)
    inputs: {positions: {}}
    nodes:
      - id: tables
        # Tables have at least one pair, which at position 0 does not turn.
        expr: >-
          rope_tables(positions, width, rope_theta ** (width / rotary_dim), rope_options) if rotary_dim
          else rope_tables(zeros_like(positions), 2)
    outputs: {cos: tables.cos, sin: tables.sin}
key_rules:
  - {ignore: "**.rotary_emb.inv_freq"}
