#!/bin/sh
# Gets what the tests need: llama-server, the tiny models and the official SDKs.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

find_server
python_with openai==3.76.1 anthropic==2.25.0
python_with_gguf
# Running tests may have the models mapped, so they are written only when their recipe changes.
recipe=$(cksum <"$here/tiny_models.py")
if [ "$recipe" != "$(cat "$tools/models/tiny-gguf.recipe" 2>/dev/null)" ]; then
  "$python" "$here/tiny_models.py" "$tools/models"
  echo "$recipe" >"$tools/models/tiny-gguf.recipe"
fi
cp "$here/tools-template.jinja" "$tools/models/"
