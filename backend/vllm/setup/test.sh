#!/bin/sh
# Gets the CPU build of vLLM and the newest release's sources for the tests, and writes
# the models that only vLLM runs. The MLX set-up writes the others.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

install_cpu_vllm
install_newest_vllm "$tools/vllm/bin/python"
install_newest_vllms_needs
[ -d "$tools/models/dense-a" ] || "$tools/vllm/bin/python" "$here/../../setup/tiny_hf_models.py" "$tools/models"
recipe=$(cat "$here/tiny_vllm_models.py" "$tools/models/dense-a/"*.json | cksum)
if [ "$recipe" != "$(cat "$tools/models/tiny-vllm.recipe" 2>/dev/null)" ]; then
  "$tools/vllm/bin/python" "$here/tiny_vllm_models.py" "$tools/models"
  echo "$recipe" >"$tools/models/tiny-vllm.recipe"
fi
