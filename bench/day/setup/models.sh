#!/bin/sh
# Writes the day's models of one size, and prints their folder. Quick the second time. vLLM's test.sh comes first.
#
#   models.sh SIZE
set -eu
here=$(cd "$(dirname "$0")" && pwd)
backend=$here/../../../backend
# shellcheck source=backend/setup/tools.sh
. "$backend/setup/tools.sh"
out=$tools/day/models-$1

recipe=$(cat "$here"/*.py "$here/template.jinja" | cksum)
if [ "$recipe" != "$(cat "$out/recipe" 2>/dev/null)" ]; then
  demo_checkpoint
  python_with numpy gguf==0.17.1
  say "Writing the day's models in $out"
  rm -rf "$out"
  "$tools/vllm/bin/python" "$here/hf_models.py" "$checkpoint" "$out" "$1" >&2
  PYTHONPATH=$backend/llamacpp/setup "$python" -B "$here/gguf_models.py" "$checkpoint" "$out" "$1" >&2
  echo "$recipe" >"$out/recipe"
fi
echo "$out"
