version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  service_suffix: Compiler
breaking:
  use: [FILE]
