key_rules:
  - {ignore: ["*.step", "h.{5..19,30}.**", "[x-z]*"]}
  - {allow_unused: head.*, when: true}
  - {ignore: h.1.s2, when: false}
  - {optional_prefix: model}
  - {block_size: [4, 4]}
  - {from: ["*.q", "*.s"], to: "*.w", steps: [{dequantise: fp8}]}
  - {from: ["**.{e}.gate", "**.{e}.up"], to: "**.fused", steps: [{stack: e}, {concatenate: 1}]}
  - {from: "**.fused", to: "**.part{i}", steps: [{permute: [2, 0, 1]}, {unstack: i}], read_only: true}
  - from: h.?.qkv
    to: ["h.?.a", "h.?.b"]
    steps:
      - {reshape: {from: [6, -1], to: [2, 3, -1]}}
      - {split: {axis: 1, sizes: [1, 2]}}
      - {cast: {from: bfloat16, to: float32}}
      - {add: 1}
      - {scale: 0.5}
