#!/bin/sh
# Gets llama-server and a model, and prints a config for `rekindle replay`.
#
#   LLAMA_SERVER  the engine (default: one on PATH, else Debian's, else conda-forge's)
#   MODEL         a GGUF file, or hybrid, sliding or qwen35 for a small untrained
#                 model of that kind (default: SmolLM2-135M-Instruct)
#   KV            the KV type (default: f16)
#   ENGINE_FLAGS  more flags for the engine, split at spaces
set -euf
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

LLAMA_SERVER=${LLAMA_SERVER:-$(command -v llama-server || true)}
find_server || find_older_server
find_model

window=17408
set -- "$server" -m "$model" --port 8000 --slot-save-path "$tools/slots" \
  -c "$window" -np 1 -ctk "${KV:-f16}" -ctv "${KV:-f16}"
# The demo model was trained to 8K tokens. Past that its text is poor, but its timing holds.
[ -n "${MODEL:-}" ] || set -- "$@" --override-kv "llama.context_length=int:$window"

echo '[[backend]]'
echo 'url = "http://127.0.0.1:8000"'
echo 'kind = "llamacpp"'
printf 'slot_dir = %s\n' "$(toml_string "$tools/slots")"
echo 'command = ['
for arg in "$@" ${ENGINE_FLAGS:-}; do printf '  %s,\n' "$(toml_string "$arg")"; done
echo ']'
