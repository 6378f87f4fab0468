#!/bin/sh
# Installs the caches that rekindle is measured beside, each in an environment of its own,
# and writes the models that only the table uses. Quick the second time.
# The engines' test.sh scripts come first.
set -eu
backend=$(cd "$(dirname "$0")/../../../backend" && pwd)
# shellcheck source=backend/setup/tools.sh
. "$backend/setup/tools.sh"
# shellcheck source=bench/rivals/setup/hearth_install.sh
. "$(dirname "$0")/hearth_install.sh"
rivals=$tools/rivals
python_with numpy gguf==0.17.1
install_hearth

# This environment sees the packages of vLLM's, and changes none. LMCache's own list of needs would bring CUDA.
if [ ! -e "$rivals/lmcache-cpu/installed" ]; then
  say "Installing LMCache"
  "$tools/vllm/bin/python" -m venv --clear --system-site-packages "$rivals/lmcache-cpu"
  set -- "$rivals/lmcache-cpu/bin/python" -m pip install -q --no-warn-conflicts
  "$@" --no-deps lmcache==0.5.7.post1 >&2 || die "pip cannot install LMCache; check the network"
  "$@" aiofile==3.14.0 aiofiles==25.1.0 awscrt==0.38.3 nvtx==0.2.17 opentelemetry-exporter-prometheus==0.67b1 redis==8.2.1 \
    sortedcontainers==2.4.0 cachetools cryptography numba >&2 || die "pip cannot install what LMCache needs; check the network"
  : >"$rivals/lmcache-cpu/installed"
fi

recipe=$(cat "$backend/setup/shaped_hf_model.py" "$backend/llamacpp/setup/large_model.py" | cksum)
if [ "$recipe" != "$(cat "$tools/models/thin.recipe" 2>/dev/null)" ]; then
  "$tools/vllm/bin/python" "$backend/setup/shaped_hf_model.py" thin "$tools/models/thin"
  "$python" "$backend/llamacpp/setup/large_model.py" --thin "$tools/models/thin-8b.gguf"
  echo "$recipe" >"$tools/models/thin.recipe"
fi
