#!/bin/sh
# Gets what the tests need: two builds of llama-server, the tiny models and the official SDKs.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"
. "$here/engine.sh"

find_server || die "the tests need llama.cpp build 11669 or later; give LLAMA_SERVER=PATH"
find_older_server
python_with openai==3.76.1 anthropic==2.25.0
write_tiny_models
cp "$here/tools-template.jinja" "$here/thinking-template.jinja" "$tools/models/"
