#!/usr/bin/env bash
# The S3 server and the proxy that the replica tests run against.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/.tools/conda
if [ ! -x "$prefix/bin/weed" ] || [ ! -x "$prefix/bin/nginx" ]; then
  [ -d "$prefix/conda-meta" ] && verb=install || verb=create
  micromamba "$verb" --yes --quiet --prefix "$prefix" --channel conda-forge seaweedfs nginx
fi
