#!/bin/sh
# Gets vllm-mlx and a model, and prints a config for `rekindle replay`.
#
#   MODEL            a folder or a Hugging Face name (default: SmolLM2-135M-Instruct)
#   VLLM_MLX_PYTHON  a Python that has vllm-mlx (default: the pinned install)
#   KV               the KV type on disk: lossless (default), q8 or q4
#   ENGINE_FLAGS     more flags for the engine, split at spaces, such as --continuous-batching
set -euf
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/../../mlx/setup/engine.sh"
. "$here/engine.sh"

set --
if [ -z "${VLLM_MLX_PYTHON:-}" ]; then
  install_vllm_mlx
  VLLM_MLX_PYTHON=$tools/vllm-mlx/bin/python
  # The Linux wheel's own BLAS is 12 times slower.
  [ "$(uname -s)" != Linux ] || set -- env "LD_PRELOAD=$tools/vllm-mlx/lib/libopenblas.so.0"
fi

demo_model "$VLLM_MLX_PYTHON"
# shellcheck disable=SC2086 # a list
demo_config vllm-mlx "$@" "$(absolute "$here/../../../rekindle")" engine vllm-mlx --python "$VLLM_MLX_PYTHON" \
  --disk-kv "${KV:-lossless}" -- "$model" --host 127.0.0.1 --port 8000 ${ENGINE_FLAGS:-}
