modelkiln: 1
doc: GPT-NeoX and Pythia, whose attention and MLP usually read the same input.
family:
  model_type: gpt_neox
  extends: [causal, rotary]
  architectures:
    GPTNeoXForCausalLM: CausalLM
    GPTNeoXModel: Decoder
    GPTNeoXForSequenceClassification: SequenceClassifier
    GPTNeoXForTokenClassification: TokenClassifier
    GPTNeoXForQuestionAnswering: QuestionAnswerer
  fields:
    vocab_size: 50432
    hidden_size: 6144
    intermediate_size: 24576
    num_hidden_layers: 44
    num_attention_heads: 64
    hidden_act: {default: gelu, values: $activations}
    layer_norm_eps: 1e-5
    attention_bias: true
    attention_dropout: 0.0
    hidden_dropout: 0.0
    classifier_dropout: 0.1
    use_parallel_residual: true
    tie_word_embeddings: false
    head_dim: {type: int, default: $(hidden_size // num_attention_heads), derived: true}
    rope_theta: {default: 10000.0, from: [rope_scaling.rope_theta, rope_parameters.rope_theta, rotary_emb_base]}
    partial_rotary_factor:
      default: 0.25
      from: [rope_scaling.partial_rotary_factor, rope_parameters.partial_rotary_factor, rotary_pct]
    # transformers 4 repeats rotary_emb_base and rotary_pct under these names, and 5 reads neither.
    repeated_base: {type: float, optional: true, from: [rope_theta]}
    repeated_pct: {type: float, optional: true, from: [partial_rotary_factor]}
  ignored: [attention_probs_dropout_prob, hidden_dropout_prob]
  requires:
    head_dim * num_attention_heads == hidden_size: hidden_size must be num_attention_heads times head_dim
params:
  partial_rotary: true
blocks:
  Attention:
    inputs: &layer_inputs {x: {}, cos: {}, sin: {}, mask: {optional: true}, documents: {optional: true}}
    tensor_parallel: {query_key_value: columns, dense: rows}
    nodes:
      - {id: query_key_value, type: Linear, params: {out_features: $(3 * hidden_size), bias: $attention_bias}}
      - {id: qkv, expr: "chunk(transpose(unflatten(query_key_value, -1, [-1, 3 * head_dim]), 1, 2), 3, -1)"}
      - {id: q, expr: "rope(qkv.0, cos, sin)"}
      - {id: k, expr: "rope(qkv.1, cos, sin)"}
      - {id: attend, type: Attend, inputs: [q, k, qkv.2, mask, documents], params: {dropout_p: $attention_dropout}}
      - {id: dense, type: Linear, params: {out_features: $hidden_size, bias: $attention_bias}}
  MLP:
    tensor_parallel: {dense_h_to_4h: columns, dense_4h_to_h: rows}
    nodes:
      - {id: dense_h_to_4h, type: Linear, params: {out_features: $intermediate_size}}
      - {id: act, type: Activation, params: {kind: $hidden_act}}
      - {id: dense_4h_to_h, type: Linear, params: {out_features: $hidden_size}}
  DecoderLayer:
    inputs: *layer_inputs
    nodes:
      - {id: input_layernorm, type: LayerNorm, params: &eps {eps: $layer_norm_eps}}
      - {id: attention, type: Attention, inputs: [input_layernorm, cos, sin, mask, documents]}
      - {id: post_attention_dropout, type: Dropout, params: &drop {p: $hidden_dropout}}
      - {id: h, expr: x if use_parallel_residual else x + post_attention_dropout}
      - {id: post_attention_layernorm, type: LayerNorm, params: *eps}
      - {id: mlp, type: MLP}
      - {id: post_mlp_dropout, type: Dropout, params: *drop}
      # In transformers' order, since Pythia magnifies a difference in rounding.
      - expr: post_mlp_dropout + post_attention_dropout + h if use_parallel_residual else post_mlp_dropout + h
  Decoder:
    inputs: &inputs
      input_ids: {shape: [B, T], dtype: int64}
      attention_mask: {shape: [B, T], dtype: int64, optional: true}
      position_ids: {shape: [B, T], dtype: int64, optional: true}
    init:
      "@Embedding.weight": &normal {name: normal, std: $init_std}
      "@Linear.weight": *normal
      "@Linear.bias": zeros
    tensor_parallel: {embed_in: rows}
    nodes:
      - {id: embed_in, type: Embedding, params: {num_embeddings: $vocab_size, embedding_dim: $hidden_size}}
      - {id: emb_dropout, type: Dropout, params: *drop}
      - {id: places, type: Positions, inputs: &passed [input_ids, attention_mask, position_ids]}
      - {id: rotary_emb, type: Rotary}
      - id: layers
        type: DecoderLayer
        repeat: $num_hidden_layers
        inputs: [emb_dropout, rotary_emb.cos, rotary_emb.sin, places.mask, places.documents]
      - {id: final_layer_norm, type: LayerNorm, params: *eps}
    outputs: {last_hidden_state: final_layer_norm}
  CausalLM:
    inputs: *inputs
    init: {lm_head.weight: *normal}
    tensor_parallel: {lm_head: gathered_columns}
    nodes:
      - &model {id: gpt_neox, type: Decoder, inputs: *passed}
      - id: lm_head
        type: Linear
        params: {out_features: $vocab_size, bias: false}
        tie: {weight: '$("gpt_neox.embed_in.weight" if tie_word_embeddings else None)'}
    outputs: {logits: lm_head}
  SequenceClassifier:
    inputs: *inputs
    nodes:
      - *model
      - {id: pooled, type: LastToken, inputs: [gpt_neox, input_ids, attention_mask]}
      - {id: score, type: Linear, params: {out_features: $num_labels, bias: false}, init: {weight: *normal}}
    outputs: {logits: score}
  TokenClassifier:
    inputs: *inputs
    nodes:
      - *model
      - {id: dropout, type: Dropout, params: {p: $classifier_dropout}}
      - {id: classifier, type: Linear, params: {out_features: $num_labels}, init: &head {weight: *normal, bias: zeros}}
    outputs: {logits: classifier}
  QuestionAnswerer:
    inputs: *inputs
    nodes:
      - *model
      - {id: qa_outputs, type: Linear, params: {out_features: 2}, init: *head}
      - {id: span, expr: "unbind(qa_outputs, -1)"}
    outputs: {start_logits: span.0, end_logits: span.1}
key_rules:
  - {ignore: "**.attention.bias"}
  - {ignore: "**.attention.masked_bias"}
  - {from: embed_out.weight, to: lm_head.weight}
  - {optional_prefix: gpt_neox}
