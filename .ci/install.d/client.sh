#!/usr/bin/env bash
# What the examples in other languages need: grpcurl, jq, protoc-gen-go, and the Node.js client's packages.
# Node.js 20, CMake and a C++ compiler are expected to be there already.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=$PWD/.tools/conda
if [ ! -x "$tools/bin/grpcurl" ] || [ ! -x "$tools/bin/jq" ] || [ ! -x "$tools/bin/protoc-gen-go" ]; then
  [ -d "$tools/conda-meta" ] && verb=install || verb=create
  micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge grpcurl jq protoc-gen-go
fi
if [ ! -d examples/node/node_modules ]; then
  (cd examples/node && npm ci --no-audit --no-fund)
fi
