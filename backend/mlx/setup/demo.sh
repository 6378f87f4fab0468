#!/bin/sh
# Gets mlx-lm and a model, and prints a config for `rekindle replay`.
#
#   MODEL         a folder or a Hugging Face name (default: SmolLM2-135M-Instruct)
#   MLX_PYTHON    a Python that has mlx-lm (default: the pinned install)
#   KV            the KV type on disk: lossless (default), q8 or q4
#   ENGINE_FLAGS  more flags for the engine, split at spaces
set -euf
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

set --
if [ -z "${MLX_PYTHON:-}" ]; then
  install_mlx
  MLX_PYTHON=$tools/mlx/bin/python
  # The Linux wheel's own BLAS is 12 times slower.
  [ "$(uname -s)" != Linux ] || set -- env "LD_PRELOAD=$tools/mlx/lib/libopenblas.so.0"
fi

demo_model "$MLX_PYTHON"
# shellcheck disable=SC2086 # a list
demo_config mlx "$@" "$(absolute "$here/../../../rekindle")" engine mlx --python "$MLX_PYTHON" --disk-kv "${KV:-lossless}" \
  -- --model "$model" --port 8000 ${ENGINE_FLAGS:-}
