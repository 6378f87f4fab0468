#!/bin/sh
# Gets the CPU build of vLLM for the tests. The MLX set-up writes their models.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

install_cpu_vllm
