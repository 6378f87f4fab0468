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

model=${MODEL:-}
if [ -z "$model" ]; then
  demo_checkpoint
  model=$checkpoint
  if [ "$(uname -s)" = Linux ]; then # a CPU multiplies only float32 quickly
    model=$checkpoint-f32
    if [ ! -e "$model/converted" ]; then
      rm -rf "$model"
      "$MLX_PYTHON" -m mlx_lm convert --hf-path "$checkpoint" --mlx-path "$model" --dtype float32 >&2
      : >"$model/converted"
    fi
  fi
elif [ -e "$model" ]; then
  model=$(absolute "$model")
fi

echo '[[backend]]'
echo 'url = "http://127.0.0.1:8000"'
echo 'kind = "mlx"'
echo 'command = ['
for arg in "$@" "$(absolute "$here/../../../rekindle")" engine mlx --python "$MLX_PYTHON" --disk-kv "${KV:-lossless}" \
  -- --model "$model" --port 8000 ${ENGINE_FLAGS:-}; do
  printf '  %s,\n' "$(toml_string "$arg")"
done
echo ']'
