modelkiln: 1
doc: What all causal language models share, whatever their layers. It has masks, attention itself, and pooling.
family:
  fields:
    is_causal: true
    pad_token_id: {type: int, optional: true}
    initializer_range: 0.02
    classifier_dropout: {default: 0.1, from: [classifier_dropout, hidden_dropout]}
params:
  init_std: $(initializer_range or 0.02)
  causal: $is_causal
  detects_packing: $is_causal
blocks:
  Positions:
    doc: Positions, the mask of keys, and the documents of a packed row. One starts wherever the positions do not rise.
    inputs:
      input_ids: {shape: [B, T]}
      attention_mask: {optional: true}
      position_ids: {optional: true}
    nodes:
      - {id: positions, expr: "arange(T)[None] if position_ids is None else position_ids"}
      - {id: mask, expr: "None if attention_mask is None else attention_mask[:, None, None, :] != 0"}
      - id: documents
        expr: >-
          cumsum(position_ids <= roll(position_ids, 1, 1), 1)
          if detects_packing and attention_mask is None and position_ids is not None else None
    outputs: {positions: positions, mask: mask, documents: documents}
  Attend:
    doc: Attention over [B, heads, T, width], with the heads joined again.
    params:
      dropout_p: 0.0
      scale: {type: float, optional: true}
      window: {type: int, optional: true}
      softcap: {type: float, optional: true}
    inputs: {q: {}, k: {}, v: {}, mask: {optional: true}, documents: {optional: true}, sinks: {optional: true}}
    nodes:
      - id: attended
        # In both directions, transformers' window reaches one key further.
        expr: >-
          attention(q, k, v, attn_mask=mask, dropout_p=dropout_p, is_causal=causal, scale=scale,
          window=window if causal or window is None else window + 1, softcap=softcap, sinks=sinks, documents=documents)
      - expr: flatten(transpose(attended, 1, 2), 2)
  LastToken:
    doc: The state of each row's last token that is not padding.
    inputs:
      x: {shape: [B, T, D]}
      input_ids: {}
      attention_mask: {optional: true}
    nodes:
      - id: is_token
        # With no pad_token_id, transformers takes a single row's last position, and refuses a batch.
        expr: >-
          long(input_ids != pad_token_id) if pad_token_id is not None
          else ones_like(input_ids) if attention_mask is None or B == 1 else attention_mask
      - expr: x[arange(B), argmax(arange(T) * is_token, 1)]
key_rules:
  - {allow_unused: lm_head.weight}
