name: everything
pipeline:
  stages:
    Encoder:
    - component:
        type: ConvolutionalEncoder
        version: '1'
        params: {output_dim: 12, channel_schedule: [4, 6], kernel_sizes: [3, [3, 5]], strides: null, activation: leaky_relu}
      keys_in: [image]
      keys_out: [h]
      meta_out: {decoder_shape: shape}
    - component: {type: VariationalLatent, version: '1', params: {latent_dim: 5, beta: 1e-3}}
      keys_in: {x: h}
      keys_out: [h, mu, logvar, kl]
    Decoder:
    - component:
        type: ConvolutionalDecoder
        version: '1'
        params: {output_shape: [1, 12, 12], channel_schedule: [4, 6]}
      keys_in: [h]
      keys_out: [reconstructed]
      meta_in: {decoder_shape: shape}
    Heads:
    - component: {type: LinearEncoder, version: '1', params: {hidden_dims: [7], output_dim: 4, activation: torch.nn.GELU}}
      keys_in: [h]
      keys_out: [features]
    - component: {type: NnModule, version: '1', params: {factory: 'torch.nn.modules.linear:Linear', args: [4], kwargs: {out_features: 6}}}
      keys_in: [features]
      keys_out: [features]
    - component: {type: LatentClassificationHead, version: '1', params: {hidden_dims: null}}
      keys_in: [features]
      keys_out: [logits]
    Unused:
    - component: {type: ResNet, version: '1', params: {resnet_type: resnet34, pretrained: true}}
      keys_in: [image]
      keys_out: [logits]
    Loss:
    - component: {type: ClassificationLoss, version: '1', params: {}}
      keys_in: [logits]
      keys_out: [loss]
      label_key: digit
    - component: {type: AnomalyScore, version: '1', params: {reduction: max}}
      keys_in: [image, reconstructed]
      keys_out: [score]
training: {max_epochs: 3}
data:
  input_shapes: {image: [1, 12, 12]}
  datasets: [{source: {type: synthetic, params: {feature_shape: [1, 12, 12]}}}]
  num_classes: 3
  skip_pipeline_stages: [Unused]
