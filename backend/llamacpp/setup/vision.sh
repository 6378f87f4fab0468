#!/bin/sh
# Gets the trained vision model of the benchmarks, as smolvlm.gguf and smolvlm-projector.gguf.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

projector=$tools/models/smolvlm-projector.gguf
[ ! -e "$projector" ] || exit 0
download_checkpoint HuggingFaceTB/SmolVLM-256M-Instruct smolvlm-256m "515 MB"
python_with_gguf
"$python" "$here/smollm_to_gguf.py" "$checkpoint" "$tools/models/smolvlm.gguf"
"$python" "$here/smolvlm_projector.py" "$checkpoint" "$projector.part"
mv "$projector.part" "$projector"
