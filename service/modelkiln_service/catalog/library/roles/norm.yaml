blocks:
  rmsnorm:
    role: norm
    doc: Divides the last axis by its root mean square, and scales it.
    params: {dim: {type: int}, eps: 1e-5}
    nodes:
      - {id: norm, type: RMSNorm, params: {normalized_shape: $dim, eps: $eps}}
  layernorm:
    role: norm
    doc: Standardises the last axis, then scales and shifts it.
    params: {dim: {type: int}, eps: 1e-5, bias: true}
    nodes:
      - {id: norm, type: LayerNorm, params: {normalized_shape: $dim, eps: $eps, bias: $bias}}
  batchnorm:
    role: norm
    doc: Standardises each feature over all other axes. In training, a token therefore sees later ones, and padding.
    params: {dim: {type: int}, eps: 1e-5, momentum: 0.1}
    nodes:
      - {id: rows, expr: "reshape(x, [-1, dim])"}
      - {id: norm, type: BatchNorm1d, params: {eps: $eps, momentum: $momentum}}
      - expr: reshape_as(norm, x)
  identity:
    role: norm
    doc: No normalisation.
    params: {dim: {type: int}}
    nodes:
      - expr: x
