blocks:
  causal_self_attention:
    role: attention
    doc: Causal attention with rotary positions, grouped key and value heads, and a padding mask. It has Llama's keys.
    params:
      d_model: {type: int}
      n_heads: {type: int}
      max_seq_len: {type: int, doc: Becomes a constraint on the sequence length.}
      n_kv_heads: {type: int, optional: true, doc: "A divisor of n_heads; by default, n_heads."}
      dropout: {type: float, default: 0.0, doc: "Of attention weights, in training."}
      theta: {type: float, default: 10000.0, doc: The base of the rotary frequencies.}
      bias: false
    inputs:
      x: {shape: [B, T, $d_model]}
      attention_mask: {shape: [B, T], optional: true}
    tensor_parallel: {q_proj: columns, k_proj: columns, v_proj: columns, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $d_model, bias: $bias}}
      - id: k_proj
        type: Linear
        inputs: x
        params: {out_features: $(d_model // n_heads * (n_kv_heads or n_heads)), bias: $bias}
      - id: v_proj
        type: Linear
        inputs: x
        params: {out_features: $(d_model // n_heads * (n_kv_heads or n_heads)), bias: $bias}
      - id: q
        expr: rope(transpose(unflatten(q_proj, -1, [n_heads, d_model // n_heads], split=0), 1, 2), theta)
      - id: k
        expr: rope(transpose(unflatten(k_proj, -1, [n_kv_heads or n_heads, -1], split=0), 1, 2), theta)
      - id: v
        expr: transpose(unflatten(v_proj, -1, [n_kv_heads or n_heads, -1], split=0), 1, 2)
      - id: keep
        expr: None if attention_mask is None else attention_mask[:, None, None, :] != 0
      - id: attended
        expr: >-
          scaled_dot_product_attention(q, k, v, attn_mask=keep, dropout_p=dropout if training else 0,
          is_causal=True, enable_gqa=n_kv_heads not in [None, n_heads])
      - id: merged
        expr: flatten(transpose(attended, 1, 2), 2)
        expect: [B, "$(min(T, max_seq_len))", $d_model]
      - {id: o_proj, type: Linear, params: {out_features: $d_model, bias: $bias}}
