#!/usr/bin/env bash
# Compiles a spec with grpcurl and jq alone. The server describes itself by reflection, so no .proto file is needed.
#
#   compile.sh SPEC OUTPUT.safetensors [HOST:PORT]
set -euo pipefail

spec=$1 output=$2 server=${3:-${MODELKILN_SERVER:-127.0.0.1:50051}}

call() {
  grpcurl -plaintext -max-msg-sz 1073741824 -d @ "$server" "modelkiln.v1.ModelCompiler/$1"
}

# In JSON, a bytes field is base64, and a 64-bit integer is a string.
source=$(base64 <"$spec" | tr -d '\n' | jq -Rc --arg name "$spec" '{document: {name: $name, content: .}}')

report=$(jq '{source: .}' <<<"$source" | call Validate | jq .report)
jq -r '.diagnostics[]? | "\(.code): \(.file):\(.line // 0): \(.message)"' <<<"$report" >&2
jq -e .valid <<<"$report" >/dev/null
echo "$(jq -r '.parameter_count // .parameterCount // 0' <<<"$report") parameters"

digest=$(jq '{source: ., formats: ["safetensors"], seed: "0", omit_chunks: true}' <<<"$source" | call Compile |
  jq -r 'select(.result).result.manifest.files[0].digest')

trap 'rm -f "$output.partial"' EXIT
jq -n --arg digest "$digest" '{digest: $digest}' | call ReadArtifact | jq -r .data |
  while read -r chunk; do base64 --decode <<<"$chunk"; done >"$output.partial"
sha256sum --check --quiet <<<"${digest#sha256:}  $output.partial"
mv "$output.partial" "$output"
echo "$output $digest"
