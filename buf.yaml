version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  service_suffix: Compiler
breaking:
  use: [FILE]
  # Release 0.1 named no Go package, so no Go code was generated with another.
  except: [FILE_SAME_GO_PACKAGE]
