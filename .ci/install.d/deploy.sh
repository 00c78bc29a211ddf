#!/usr/bin/env bash
# What tests/deploy and tests/drawing need: a Kubernetes API server, checkers, a browser, and the means to build the
# image without a registry or a daemon. Run it as root, on Debian.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=$PWD/.tools/conda
installed() { for program; do [ -x "$tools/bin/$program" ] || return 1; done; }
if ! installed etcd kube-apiserver kubectl actionlint docker-compose; then
  [ -d "$tools/conda-meta" ] && verb=install || verb=create
  micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge \
    etcd kubernetes-server kubernetes-client actionlint docker-compose
fi

packages=(buildah chromium debootstrap fonts-dejavu-core)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1 || ! installed promtool; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends "${packages[@]}"
fi

# Unpacked, since installing the package would start a Prometheus that listens on every interface.
if ! installed promtool; then
  scratch=$(mktemp -d)
  (cd "$scratch" && apt-get download -qq prometheus && dpkg --extract prometheus_*.deb .)
  install "$scratch/usr/bin/promtool" "$tools/bin/"
  rm -r "$scratch"
fi

# Stands in for python:3.11-slim. It is a tarball so that no tool that walks the checkout meets a second Python.
base=.tools/image/base.tar
if [ ! -f $base ]; then
  scratch=$(mktemp -d)
  debootstrap --variant=minbase --include=python3,python3-venv bookworm "$scratch/root" >/dev/null
  mkdir -p .tools/image
  tar --create --file $base.partial --directory "$scratch/root" \
    --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/lists/*' --exclude='./usr/share/doc/*' \
    --exclude='./usr/share/locale/*' --exclude='./dev/*' .
  mv $base.partial $base
  rm -r --one-file-system "$scratch"
fi
