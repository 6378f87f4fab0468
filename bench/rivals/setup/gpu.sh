#!/bin/sh
# Gets GPU builds of the engines and LMCache, writes models with Llama 3.1 8B's layers, and runs the table on them.
#
#   gpu.sh PATTERN
#
#   LLAMA_SERVER  a llama-server built for the GPU (default: conda-forge's CUDA build)
#   VLLM_PYTHON   a Python that has vLLM 0.32 to 0.35 (default: the makers' 0.32.0, in the tools folder)
set -eu
here=$(cd "$(dirname "$0")" && pwd)
backend=$here/../../../backend
# shellcheck source=backend/setup/tools.sh
. "$backend/setup/tools.sh"
# shellcheck source=bench/rivals/setup/hearth_install.sh
. "$here/hearth_install.sh"
gpu=$tools/gpu

card=$(nvidia-smi --query-gpu=memory.total,name --format=csv,noheader,nounits 2>/dev/null | head -n 1 | grep '^[0-9]') ||
  die "nvidia-smi finds no NVIDIA GPU; run this on a machine that has one, or run 'make bench' for the CPU's table"
[ "${card%%,*}" -ge 22000 ] || die "the GPU has ${card%%,*} MiB, and an 8B model with 16K tokens on vLLM needs a card of 24 GB"

python_with numpy gguf==0.17.1
install_hearth

if [ -z "${LLAMA_SERVER:-}" ]; then
  LLAMA_SERVER=$gpu/llamacpp/bin/llama-server
  "$LLAMA_SERVER" --version >/dev/null 2>&1 || conda_create "$gpu/llamacpp" 'llama.cpp=*=cuda*' ||
    die "cannot get a CUDA build of llama.cpp from conda-forge; give LLAMA_SERVER=PATH"
fi
"$LLAMA_SERVER" --list-devices 2>&1 | grep -qE '^ *(CUDA|Vulkan)[0-9]' ||
  die "$LLAMA_SERVER --list-devices shows no GPU; give a build for it with LLAMA_SERVER=PATH"

if [ -z "${VLLM_PYTHON:-}" ]; then
  VLLM_PYTHON=$gpu/vllm/bin/python
  if [ ! -e "$gpu/vllm/installed" ]; then
    say "Installing vLLM 0.32.0 in $gpu/vllm"
    "$python" -m venv --clear "$gpu/vllm"
    "$VLLM_PYTHON" -m pip install -q vllm==0.32.0 >&2 || die "pip cannot install vLLM; check the network, or give VLLM_PYTHON=PATH"
    : >"$gpu/vllm/installed"
  fi
fi
"$VLLM_PYTHON" -c 'import torch, vllm; assert torch.cuda.is_available()' ||
  die "$VLLM_PYTHON has no vLLM that can use the GPU; check the driver's version, or give VLLM_PYTHON=PATH"

# This environment sees the packages of vLLM's, and changes none.
lmcache=$tools/rivals/lmcache-gpu
if [ "$VLLM_PYTHON" != "$(cat "$lmcache/installed" 2>/dev/null)" ]; then
  say "Installing LMCache"
  packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$VLLM_PYTHON" -m venv --clear "$lmcache"
  "$VLLM_PYTHON" -c "$packages" >"$("$lmcache/bin/python" -c "$packages")/vllm.pth"
  "$lmcache/bin/python" -m pip install -q lmcache==0.5.7.post1 "torch==$("$VLLM_PYTHON" -c 'import torch; print(torch.__version__.split("+")[0])')" >&2 ||
    die "pip cannot install LMCache beside this vLLM; check the network"
  echo "$VLLM_PYTHON" >"$lmcache/installed"
fi

if [ ! -e "$tools/models/8b/written" ]; then
  say "Writing two models with random weights, 18 GB in all"
  "$python" "$backend/llamacpp/setup/large_model.py" "$tools/models/8b.gguf"
  "$VLLM_PYTHON" "$backend/setup/shaped_hf_model.py" 8b "$tools/models/8b"
  : >"$tools/models/8b/written"
fi

export LLAMA_SERVER VLLM_PYTHON VLLM_MODEL="$tools/models/8b" MODEL="$tools/models/8b.gguf" ENGINE_FLAGS="-ngl 99 ${ENGINE_FLAGS:-}" \
  REKINDLE_BENCH_GPU="${card#*, }" PREFILL=1 ROUNDS="${ROUNDS:-5}"
exec "$here/run.sh" "$1"
