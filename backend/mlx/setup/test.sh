#!/bin/sh
# Gets what the tests need: mlx-lm, the tiny models that they share with vLLM's, and their own.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

install_mlx
recipe=$(cksum <"$here/../../setup/tiny_hf_models.py")
if [ "$recipe" != "$(cat "$tools/models/tiny-hf.recipe" 2>/dev/null)" ]; then
  "$tools/mlx/bin/python" "$here/../../setup/tiny_hf_models.py" "$tools/models"
  echo "$recipe" >"$tools/models/tiny-hf.recipe"
fi
recipe=$(cat "$here/tiny_mlx_models.py" "$here/shaped_model.py" "$tools/models/tiny-hf.recipe" | cksum)
if [ "$recipe" != "$(cat "$tools/models/tiny-mlx.recipe" 2>/dev/null)" ]; then
  "$tools/mlx/bin/python" "$here/tiny_mlx_models.py" "$tools/models"
  echo "$recipe" >"$tools/models/tiny-mlx.recipe"
fi
