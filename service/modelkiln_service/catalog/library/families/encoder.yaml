modelkiln: 1
doc: What encoders and encoder-decoders share. It has attention itself, and parts of heads.
family:
  fixed:
    is_causal: []  # In transformers it would change some kernels, and not the masks.
  ignored: [mask_token_id, sentence_transformers, sbert_ce_default_activation_function]
  requires:
    num_labels == 2 or architecture[-9:] != "Answering": num_labels must be 2, for an answer's first and last token
blocks:
  Attend:
    doc: Attention over [B, T, heads * width]. `mask` is a tokenizer's, and `bias` is added to the scores in its place.
    params:
      heads: {type: int}
      dropout_p: 0.0
      causal: false
      scale: {type: float, optional: true}
    inputs: {q: {shape: [_, _, D]}, k: {}, v: {}, mask: {optional: true}, bias: {optional: true}}
    nodes:
      - {id: query, expr: "transpose(unflatten(q, -1, [-1, D // heads]), 1, 2)"}
      - {id: key, expr: "transpose(unflatten(k, -1, [-1, D // heads]), 1, 2)"}
      - {id: value, expr: "transpose(unflatten(v, -1, [-1, D // heads]), 1, 2)"}
      - {id: visible, expr: "bias if mask is None else mask[:, None, None, :] != 0"}
      - id: attended
        expr: attention(query, key, value, visible, dropout_p, is_causal=causal, scale=scale)
      - expr: flatten(transpose(attended, 1, 2), 2)
  ClassificationHead:
    params: {p: {type: float}}
    inputs: {x: {shape: [B, D]}}
    nodes:
      - expr: dropout(x, p)
      - {id: dense, type: Linear, params: {out_features: $D}}
      - expr: dropout(tanh(dense), p)
      - {id: out_proj, type: Linear, params: {out_features: $num_labels}}
  Span:
    doc: The logits of an answer's first and last token.
    inputs: {x: {shape: [B, T, 2]}}
    nodes:
      - {id: ends, expr: "unbind(x, -1)"}
    outputs: {start_logits: ends.0, end_logits: ends.1}
  Choices:
    doc: Makes each choice of a question a row of the batch.
    inputs: {input_ids: {}, attention_mask: {optional: true}, token_type_ids: {optional: true}}
    nodes:
      - {id: ids, expr: "flatten(input_ids, 0, 1)"}
      - {id: mask, expr: "None if attention_mask is None else flatten(attention_mask, 0, 1)"}
      - {id: types, expr: "None if token_type_ids is None else flatten(token_type_ids, 0, 1)"}
    outputs: {ids: ids, mask: mask, types: types}
