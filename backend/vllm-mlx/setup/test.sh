#!/bin/sh
# Gets what the tests need: vllm-mlx, the tiny models of mlx-lm's tests, and a multimodal one.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

install_vllm_mlx
"$here/../../mlx/setup/test.sh"
recipe=$(cat "$here/tiny_multimodal.py" "$tools/models/tiny-hf.recipe" | cksum)
if [ "$recipe" != "$(cat "$tools/models/tiny-multimodal.recipe" 2>/dev/null)" ]; then
  "$tools/vllm-mlx/bin/python" "$here/tiny_multimodal.py" "$tools/models"
  echo "$recipe" >"$tools/models/tiny-multimodal.recipe"
fi
