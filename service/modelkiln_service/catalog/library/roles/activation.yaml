blocks:
  relu:
    role: activation
    doc: max(x, 0).
    nodes:
      - type: ReLU
  gelu:
    role: activation
    doc: x times the normal distribution function of x.
    nodes:
      - type: GELU
  silu:
    role: activation
    doc: x times sigmoid(x).
    nodes:
      - type: SiLU
  tanh:
    role: activation
    doc: The hyperbolic tangent.
    nodes:
      - type: Tanh
  identity:
    role: activation
    doc: No activation.
    nodes:
      - expr: x
