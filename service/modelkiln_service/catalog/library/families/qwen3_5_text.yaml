modelkiln: 1
doc: The text model of Qwen3.5, a dense hybrid of gated delta nets and attention.
family:
  model_type: qwen3_5_text
  extends: [hybrid]
  architectures:
    Qwen3_5ForCausalLM: CausalLM
    Qwen3_5TextModel: Decoder
    Qwen3_5TextForSequenceClassification: SequenceClassifier
  fields:
    vocab_size: 248320
    intermediate_size: 12288
    num_key_value_heads: 4
  fixed:
    output_gate_type: [swish, silu]
  # Text has one position on all three axes of the multimodal rotation, which is then the plain one.
  ignored: [
    rope_parameters.mrope_section, rope_parameters.mrope_interleaved, rope_scaling.mrope_section, rope_scaling.mrope_interleaved,
  ]
key_rules:
  # The checkpoint of a whole vision-language model.
  - {ignore: "model.visual.**"}
  - {from: "model.language_model.**", to: "model.**", read_only: true}
