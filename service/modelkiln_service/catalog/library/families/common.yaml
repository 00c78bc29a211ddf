modelkiln: 1
doc: What every config.json may hold. Each family extends this file.
family:
  fields:
    num_labels: 2  # The length of id2label comes first.
    quant_method: {type: str, optional: true, from: [quantization_config.quant_method], values: [fp8, mxfp4]}
    weight_block_size: {type: list, optional: true, from: [quantization_config.weight_block_size]}
  fixed:
    is_causal: [true]
    add_cross_attention: [false]
    tie_encoder_decoder: [false]
    pruned_heads: [{}]
    per_layer_config: [{}]
  ignored: [
    # The file itself.
    model_type, architectures, transformers_version, transformers.js_config, transformers_weights, auto_map,
    custom_pipelines, name_or_path, dtype, torch_dtype, quantization_config, unsloth_fixed, unsloth_version,
    # How transformers runs the model, and what else it returns.
    attn_implementation, experts_implementation, cache_implementation, use_cache, gradient_checkpointing, torchscript,
    use_bfloat16, tf_legacy_loss, chunk_size_feed_forward, return_dict, output_attentions, output_hidden_states,
    output_past, is_encoder_decoder, is_decoder, cross_attention_hidden_size, tie_word_embeddings,
    # Labels, tasks and tokens.
    id2label, label2id, problem_type, finetuning_task, task_specific_params, tokenizer_class, prefix,
    bos_token_id, eos_token_id, eos_token_ids, pad_token_id, sep_token_id, cls_token_id, decoder_start_token_id,
    # Generation.
    max_length, min_length, do_sample, early_stopping, num_beams, num_beam_groups, diversity_penalty, temperature,
    top_k, top_p, typical_p, repetition_penalty, length_penalty, no_repeat_ngram_size, encoder_no_repeat_ngram_size,
    bad_words_ids, num_return_sequences, output_scores, return_dict_in_generate, forced_bos_token_id,
    forced_eos_token_id, forced_decoder_ids, remove_invalid_values, exponential_decay_length_penalty, suppress_tokens,
    begin_suppress_tokens,
  ]
params:
  activations: [
    gelu, gelu_python, gelu_new, gelu_fast, gelu_accurate, gelu_pytorch_tanh, gelu_python_tanh, gelu_10, quick_gelu,
    silu, swish, relu, relu2, relu6, leaky_relu, hardswish, mish, sigmoid, tanh, laplace, sqrtsoftplus, linear,
  ]
key_rules:
  - {block_size: $weight_block_size}
blocks:
  Activation:
    doc: An activation, by its name in a config.
    params: {kind: {type: str}}
    nodes:
      - expr: >-
          silu(x) if kind in ["silu", "swish"] else gelu(x) if kind in ["gelu", "gelu_python"]
          else gelu(x, approximate="tanh")
          if kind in ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"]
          else clamp(gelu(x), -10, 10) if kind == "gelu_10" else x * sigmoid(1.702 * x) if kind == "quick_gelu"
          else relu(x) if kind == "relu" else relu(x) ** 2 if kind == "relu2" else relu6(x) if kind == "relu6"
          else leaky_relu(x) if kind == "leaky_relu" else hardswish(x) if kind == "hardswish"
          else mish(x) if kind == "mish" else sigmoid(x) if kind == "sigmoid" else tanh(x) if kind == "tanh"
          else 0.5 * (1 + erf((x - 0.707107) / (0.282095 * sqrt(2)))) if kind == "laplace"
          else sqrt(softplus(x)) if kind == "sqrtsoftplus" else [x][{"linear": 0}[kind]]
