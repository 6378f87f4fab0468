#!/bin/sh
# Gets Ollama and a model, and shows what an unload and a restart cost, bare and under `./rekindle run`.
# It uses a home folder and a port of its own, so an Ollama that you run is left alone.
#
#   OLLAMA  the program (default: one on PATH, else a build of its makers' module)
#   MODEL   a GGUF file, or hybrid, sliding or qwen35 for a small untrained
#           model of that kind (default: SmolLM2-135M-Instruct)
#   PHRASES the prompt's length, in sentences of about 12 tokens (default: 160)
#   PORT    (default: 11534)
set -eu
own=$(cd "$(dirname "$0")" && pwd)
here=$own/../../llamacpp/setup
. "$own/../../setup/tools.sh"
# shellcheck source=../../llamacpp/setup/engine.sh
. "$here/engine.sh"
. "$own/engine.sh"

if [ -n "${OLLAMA:-}" ]; then
  ollama=$(command -v "$OLLAMA") || die "OLLAMA=$OLLAMA is not a program; give the path of ollama, or leave it out"
elif ! ollama=$(command -v ollama); then
  find_server || die "install Ollama (https://ollama.com/download), or give LLAMA_SERVER=PATH for it to be built around"
  build_ollama "$server"
fi
find_model

work=$(mktemp -d)
pid=
stop() {
  [ -z "$pid" ] || { kill "$pid" 2>/dev/null && wait "$pid"; } || true
  pid=
}
trap 'stop; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
export HOME="$work" OLLAMA_MODELS="$work/models" OLLAMA_HOST="127.0.0.1:${PORT:-11534}" OLLAMA_NO_CLOUD=1 OLLAMA_CONTEXT_LENGTH=8192

get() { curl -fs --noproxy '*' "http://$OLLAMA_HOST$1"; }

start() {
  ! get / >/dev/null || die "$OLLAMA_HOST is taken; give another PORT"
  "$@" "$ollama" serve >>"$work/log" 2>&1 &
  pid=$!
  until get /api/version >/dev/null; do
    kill -0 "$pid" 2>/dev/null || die "Ollama did not start: $(tail -n 1 "$work/log")"
    sleep 0.1
  done
}

prompt=$(awk -v lines="${PHRASES:-160}" 'BEGIN { for (i = 1; i <= lines; i++) printf "Shelf %d holds %d books. ", i, i * 37 % 101 }')

# row WHAT asks for one token, and prints Ollama's own figures.
row() {
  reply=$(curl -sS --noproxy '*' "http://$OLLAMA_HOST/api/generate" \
    -d "{\"model\":\"demo\",\"prompt\":\"$prompt\",\"stream\":false,\"options\":{\"temperature\":0,\"num_predict\":1}}")
  field() { printf '%s' "$reply" | sed -n "s/.*\"$1\":\([0-9]*\).*/\1/p" | grep . || echo 0; }
  [ "$(field total_duration)" != 0 ] || die "Ollama answered: $reply"
  printf '| %-30s | %6d | %6d | %7d | %14d |\n' "$1" "$(field prompt_eval_count)" "$(field prompt_eval_cached_count)" \
    $(($(field load_duration) / 1000000)) $(($(field total_duration) / 1000000))
}

# rows LABEL [COMMAND...] measures Ollama as that command starts it.
rows() {
  label=$1
  shift
  start "$@"
  printf 'FROM "%s"\n' "$model" >"$work/Modelfile"
  "$ollama" create demo -f "$work/Modelfile" >"$work/created" 2>&1 || die "ollama create failed: $(tail -n 1 "$work/created")"
  row "$label: cold"
  row "$label: from memory"
  "$ollama" stop demo >/dev/null 2>&1
  while get /api/ps | grep -q demo; do sleep 0.1; done
  row "$label: after an unload"
  stop
  start "$@"
  row "$label: after a restart"
  stop
}

echo '| Ollama                         | Prompt | Cached | Load ms | First token ms |'
echo '|--------------------------------|-------:|-------:|--------:|---------------:|'
rows bare
rows rekindle ./rekindle run --cache-dir "$work/cache" --
