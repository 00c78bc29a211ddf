# Midpoint steps of a neural ODE, with one shared field that is told the time.
modelkiln: 1
params: {steps: 3}
inputs: {y0: {shape: [B, 4]}}
blocks:
  F:
    params: {t: 0.0}
    nodes:
      - expr: cat([x, full_like(x[:, :1], t)], 1)
      - {id: fc, type: Linear, params: {out_features: 4}}
      - {type: Tanh}
  RK2:
    params: {t: 0.0, dt: 0.1}
    nodes:
      - {id: k1, type: F, share: f, params: {t: $t}}
      - expr: x + dt / 2 * k1
      - {id: k2, type: F, share: f, params: {t: $(t + dt / 2)}}
      - expr: x + dt * k2
nodes:
  - {id: path, type: RK2, repeat: $steps, params: {t: $(index / steps), dt: $(1 / steps)}}
  - expr: stack([y0] + path[:], 1)
