modelkiln: 1
doc: The RMSNorm of Gemma and of the hybrid Qwens, in place of the usual one.
family: {}
blocks:
  RMSNorm:
    doc: Its gain is 1 + weight, and it works in float32.
    params: {eps: 1e-6}
    inputs: {x: {shape: [..., D]}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$D]}, init: zeros}
      - expr: type_as(rms_norm(float(x), [D], 1 + float(weight), eps), x)
