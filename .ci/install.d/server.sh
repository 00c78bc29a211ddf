#!/usr/bin/env bash
# SeaweedFS is the S3 server that the replica tests run against.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/.tools/conda
if [ ! -x "$prefix/bin/weed" ]; then
  [ -d "$prefix/conda-meta" ] && verb=install || verb=create
  micromamba "$verb" --yes --quiet --prefix "$prefix" --channel conda-forge seaweedfs
fi
