# Network layers of nexuml-library 0.2, with its state-dict keys. Each is registered as nexuml.<name>.
# The dense stacks are not here: their keys count the layers that are present, so the NexuML reader writes them out.
modelkiln: 1
blocks:
  ConvolutionalEncoder:
    doc: Strided convolutions, then a Linear on all that is left. feature_map is the tensor before flattening.
    params:
      output_dim: 128
      channel_schedule: [16, 32, 64]
      kernel_sizes: {type: list, optional: true, doc: One for each step; 3 by default.}
      strides: {type: list, optional: true, doc: One for each step; 2 by default.}
      paddings: {type: list, optional: true, doc: Half of each kernel by default. Needed if a kernel is a pair.}
      activation: {default: ReLU, doc: "A type, or {name, ...} with its params.", type: any}
    inputs:
      x: {shape: [_, _, _, _]}
    nodes:
      - id: encoder
        type: _Down
        repeat: $(len(channel_schedule))
        params:
          channels: $(channel_schedule[index])
          kernel: $(kernel_sizes[index] if kernel_sizes else 3)
          stride: $(strides[index] if strides else 2)
          padding: $(paddings[index] if paddings else kernel_sizes[index] // 2 if kernel_sizes else 1)
          activation: $activation
      - {type: Flatten}
      - {id: projection, type: Linear, params: {out_features: $output_dim}}
    outputs: {output: projection, feature_map: encoder}

  ConvolutionalDecoder:
    doc: The mirror of ConvolutionalEncoder. Only the shape of feature_map is used.
    params:
      output_shape: {type: list, doc: "[channels, height, width]"}
      channel_schedule: [16, 32, 64]
      kernel_sizes: {type: list, optional: true, doc: The encoder's.}
      strides: {type: list, optional: true, doc: The encoder's.}
      paddings: {type: list, optional: true, doc: The encoder's.}
      activation: {default: ReLU, doc: "A type, or {name, ...} with its params.", type: any}
    inputs:
      x: {shape: [_, _]}
      feature_map: {shape: [_, C, H, W]}
    nodes:
      - {id: projection, type: Linear, params: {out_features: $(C * H * W)}}
      - {type: Unflatten, params: {dim: 1, unflattened_size: [$C, $H, $W]}}
      - id: decoder
        type: _Up
        repeat: $(len(channel_schedule) - 1)
        params:
          channels: $(channel_schedule[-2 - index])
          kernel: $(kernel_sizes[-2 - index] if kernel_sizes else 3)
          scale: $(strides[-2 - index] if strides else 2)
          padding: $(paddings[-2 - index] if paddings else kernel_sizes[-2 - index] // 2 if kernel_sizes else 1)
          activation: $activation
      - type: Upsample
        params: {size: "$([output_shape[-2], output_shape[-1]])", mode: bilinear, align_corners: false}
      - {id: output_head, type: Conv2d, params: {out_channels: "$(output_shape[0])", kernel_size: 3, padding: 1}}

  VariationalLatent:
    doc: A sample from a learned Gaussian, or its mean in eval mode. kl is the batch's mean, given for each sample.
    params: {latent_dim: 32, beta: 1.0}
    inputs:
      x: {shape: [B, ...]}
    nodes:
      - {id: flat, type: Flatten}
      - {id: mu_proj, type: Linear, inputs: flat, params: {out_features: $latent_dim}}
      - {id: logvar_proj, type: Linear, inputs: flat, params: {out_features: $latent_dim}}
      - id: sample
        expr: mu_proj + randn_like(mu_proj) * exp(logvar_proj / 2) if training else mu_proj
      - id: kl
        expr: expand(beta * mean(sum(mu_proj ** 2 + exp(logvar_proj) - logvar_proj - 1, 1)) / 2, [B])
    outputs: {sample: sample, mean: mu_proj, log_variance: logvar_proj, kl: kl}

  ResNet:
    doc: A ResNet without its classifier. The defaults are ResNet-18's.
    params:
      depths: [2, 2, 2, 2]
      bottleneck: false
      cifar_stem: {default: true, doc: "A 3x3 first convolution, and no pooling after it."}
    nodes:
      - {id: model, type: _Backbone, params: {depths: $depths, bottleneck: $bottleneck, small: $cifar_stem}}

  AnomalyScore:
    doc: The squared error of each sample. The longer input is cut short.
    params:
      reduction: {default: mean, doc: mean or max.}
    inputs: {original: {}, reconstructed: {}}
    nodes:
      - {id: a, type: Flatten, inputs: original}
      - {id: b, type: Flatten, inputs: reconstructed}
      - expr: (b[:, :size(a, 1)] - a[:, :size(b, 1)]) ** 2
      - {type: nexuml.TokenPool, params: {dim: 1, pooling_type: $reduction}}

  TokenPool:
    doc: Pools one axis.
    params:
      dim: -2
      pooling_type: {default: mean, doc: "mean, max, std, mean_std, cls or multilayer."}
      remove_dim: true
      skip_first: false
    blocks:
      mean:
        params: &axis {axis: {type: int}}
        nodes:
          - expr: mean(x, axis, keepdim=True)
      max:
        params: *axis
        nodes:
          - expr: amax(x, axis, keepdim=True)
      std:
        params: *axis
        nodes:
          - expr: std(x, axis, keepdim=True)
      mean_std:
        params: *axis
        nodes:
          - expr: cat([mean(x, axis, keepdim=True), std(x, axis, keepdim=True)], -1)
      cls:
        params: *axis
        nodes:
          - expr: transpose(transpose(x, axis, 0)[:1], 0, axis)
      multilayer:
        params: *axis
        nodes:
          - {id: layers, type: Transpose, params: {dim0: $axis, dim1: 1}}
          - expr: flatten(cat([mean(layers, 2), std(layers, 2)], -1) if dim(layers) > 3 else layers, 1)
    nodes:
      - expr: transpose(transpose(x, dim, 0)[1:], 0, dim)
        when: $(skip_first and pooling_type != 'cls' and pooling_type != 'multilayer')
      - {type: $pooling_type, params: {axis: $dim}}
      - {type: Squeeze, params: {dim: $dim}, when: $(pooling_type != 'multilayer' and (remove_dim or pooling_type == 'cls'))}

  AttentionPool:
    doc: Attention from one learned query over the tokens.
    params: {dim: -2, remove_dim: true, n_heads: 8}
    inputs:
      x: {shape: [B, _, D]}
    nodes:
      - {id: q, type: Parameter, params: {shape: [1, 1, $D]}, init: zeros}
      - id: query
        expr: expand(q, [B, 1, D])
      - {id: attention, type: MultiheadAttention, inputs: [query, x, x], params: {num_heads: $n_heads, batch_first: true}}
      - {type: Squeeze, params: {dim: $dim}, when: $remove_dim}

  AttentiveStatisticsPool:
    doc: The mean and the deviation of the tokens under learned weights, projected back to the input's width.
    params: {dim: -2, remove_dim: true, hidden_dim: 128}
    inputs:
      x: {shape: [_, _, D]}
    nodes:
      - {id: lin, type: Linear, params: {out_features: $hidden_dim}}
      - {type: Tanh}
      - {id: v, type: Linear, params: {out_features: 1}}
      - {id: weights, type: Softmax, params: {dim: 1}}
      - id: centre
        expr: sum(weights * x, 1)
      - expr: cat([centre, sqrt(sum(weights * (x - unsqueeze(centre, 1)) ** 2, 1) + 1e-9)], -1)
      - {id: projection, type: Linear, params: {out_features: $D}}
      - {type: Unsqueeze, params: {dim: $dim}, when: $(not remove_dim)}

  L2Normalize:
    doc: Unit length on the last axis.
    params: {eps: 1e-12}
    nodes:
      - expr: x / clamp(sqrt(sum(x ** 2, -1, keepdim=True)), min=eps)

  AdditiveNoise:
    doc: Gaussian noise in proportion to the input's deviation, in training mode only.
    params: {noise_level: 0.1}
    nodes:
      - expr: x + randn_like(x) * noise_level * std(x) if training else x

  LogitsToClass:
    doc: The index of the largest logit, in the logits' dtype.
    nodes:
      - expr: type_as(argmax(x, -1), x)

  _Down:
    params: {channels: {type: int}, kernel: {}, stride: {}, padding: {}, activation: {}}
    nodes:
      - {id: "0", type: Conv2d, params: {out_channels: $channels, kernel_size: $kernel, stride: $stride, padding: $padding}}
      - {id: "1", type: BatchNorm2d}
      - {type: $activation}

  _Up:
    params: {channels: {type: int}, kernel: {}, scale: {}, padding: {}, activation: {}}
    nodes:
      - {type: Upsample, params: {scale_factor: $scale, mode: bilinear, align_corners: false}}
      - {id: "1", type: Conv2d, params: {out_channels: $channels, kernel_size: $kernel, padding: $padding}}
      - {id: "2", type: BatchNorm2d}
      - {type: $activation}

  _Backbone:
    params: {depths: {type: list}, bottleneck: {type: bool}, small: {type: bool}}
    init: {"@Conv2d.weight": {name: kaiming_normal, mode: fan_out, nonlinearity: relu}}
    nodes:
      - id: conv1
        type: Conv2d
        params:
          out_channels: 64
          kernel_size: $(3 if small else 7)
          stride: $(1 if small else 2)
          padding: $(1 if small else 3)
          bias: false
      - {id: bn1, type: BatchNorm2d}
      - {type: ReLU}
      - {type: MaxPool2d, when: $(not small), params: {kernel_size: 3, stride: 2, padding: 1}}
      - id: layer1
        type: &residual $('_Bottleneck' if bottleneck else '_Basic')
        repeat: $(depths[0])
        params: {width: 64, stride: 1}
      - {id: layer2, type: *residual, repeat: "$(depths[1])", params: {width: 128, stride: &first $(1 if index else 2)}}
      - {id: layer3, type: *residual, repeat: "$(depths[2])", params: {width: 256, stride: *first}}
      - {id: layer4, type: *residual, repeat: "$(depths[3])", params: {width: 512, stride: *first}}
      - {type: AdaptiveAvgPool2d, params: {output_size: 1}}
      - {type: Flatten}

  _Basic:
    params: {width: {type: int}, stride: {type: int}}
    nodes:
      - {id: conv1, type: Conv2d, params: {out_channels: $width, kernel_size: 3, stride: $stride, padding: 1, bias: false}}
      - {id: bn1, type: BatchNorm2d}
      - {type: ReLU}
      - {id: conv2, type: Conv2d, params: {out_channels: $width, kernel_size: 3, padding: 1, bias: false}}
      - {id: bn2, type: BatchNorm2d}
      - {id: downsample, type: _Shortcut, inputs: x, when: $(stride > 1), params: {channels: $width, stride: $stride}}
      - expr: relu(bn2 + downsample)

  _Bottleneck:
    params: {width: {type: int}, stride: {type: int}}
    inputs:
      x: {shape: [_, C, _, _]}
    nodes:
      - {id: conv1, type: Conv2d, params: {out_channels: $width, kernel_size: 1, bias: false}}
      - {id: bn1, type: BatchNorm2d}
      - {type: ReLU}
      - {id: conv2, type: Conv2d, params: {out_channels: $width, kernel_size: 3, stride: $stride, padding: 1, bias: false}}
      - {id: bn2, type: BatchNorm2d}
      - {type: ReLU}
      - {id: conv3, type: Conv2d, params: {out_channels: $(4 * width), kernel_size: 1, bias: false}}
      - {id: bn3, type: BatchNorm2d}
      - {id: downsample, type: _Shortcut, inputs: x, when: $(C != 4 * width), params: {channels: $(4 * width), stride: $stride}}
      - expr: relu(bn3 + downsample)

  _Shortcut:
    params: {channels: {type: int}, stride: {type: int}}
    nodes:
      - {id: "0", type: Conv2d, params: {out_channels: $channels, kernel_size: 1, stride: $stride, bias: false}}
      - {id: "1", type: BatchNorm2d}
