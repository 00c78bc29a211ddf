# Weights that are computed, frozen, or kept in float32: an audio front end, and the step sizes of a state-space layer.
modelkiln: 1
name: computed_weights
params: {rate: 16000, n_fft: 400, mels: 80, width: 64, heads: 8, frames: 1500}
inputs:
  power: {shape: [B, T, "$(n_fft // 2 + 1)"]}
nodes:
  - id: mel_filters
    doc: Whisper's. Triangles of equal area, evenly spaced on Slaney's mel scale.
    type: Buffer
    params: {shape: ["$(n_fft // 2 + 1)", $mels], dtype: float32, persistent: false}
    init:
      name: formula
      let:
        mel: linspace(0, 15 + 27 * log(rate / 2000) / log(6.4), mels + 2, dtype=float64)
        edge: where(mel < 15, mel * 200 / 3, 1000 * 6.4 ** ((mel - 15) / 27))
        hz: linspace(0, rate / 2, n_fft // 2 + 1, dtype=float64)[:, None]
        rising: (hz - edge[:-2]) / diff(edge)[:-1]
        falling: (edge[2:] - hz) / diff(edge)[1:]
      expr: relu(minimum(rising, falling)) * 2 / (edge[2:] - edge[:-2])
  - id: log_mel
    expr: to(log10(clamp_min(float(power) @ mel_filters, 1e-10)), model_dtype)
  - id: project
    type: Linear
    params: {out_features: $width}
    init: {weight: orthogonal, bias: {name: normal, std: $(fan_in ** -0.5)}}
  - id: positions
    doc: Whisper's sinusoids, which its checkpoints store.
    type: Parameter
    params: {shape: [$frames, $width]}
    trainable: false
    init:
      name: formula
      let:
        angle: outer(arange(frames), exp(-log(10000) / (width // 2 - 1) * arange(width // 2)))
      expr: cat([sin(angle), cos(angle)], 1)
  - {id: hidden, expr: "project + positions[:T]"}
  - {id: mix, type: Linear, params: {out_features: $width}, init: {weight: eye, bias: zeros}}
  - {id: dt, type: Linear, params: {out_features: $heads, bias: false}}
  - id: dt_bias
    doc: Mamba's. Its softplus is log-uniform between 0.001 and 0.1.
    type: Parameter
    params: {shape: [$heads], dtype: float32}
    init:
      name: formula
      let:
        step: exp(log(0.001) + rand(shape) * log(0.1 / 0.001))
      expr: step + log(-expm1(-step))
  - id: A_log
    type: Parameter
    params: {shape: [$heads], dtype: float32}
    init: {name: formula, expr: "log(arange(1, heads + 1))"}
  - {id: limits, type: Buffer, params: {shape: [2], dtype: float32}, init: [0.001, 0.999]}
  - id: decay
    expr: clamp(exp(-exp(A_log) * softplus(float(dt) + dt_bias)), limits[0], limits[1])
outputs:
  features: mix
  decay: decay
