#!/bin/sh
# Gets what the tests need: Ollama, a llama-server for it to run, and the tiny models.
set -eu
own=$(cd "$(dirname "$0")" && pwd)
here=$own/../../llamacpp/setup
. "$own/../../setup/tools.sh"
# shellcheck source=../../llamacpp/setup/engine.sh
. "$here/engine.sh"
. "$own/engine.sh"

find_server || die "the tests need llama.cpp build 11669 or later; give LLAMA_SERVER=PATH"
build_ollama "$server"
write_tiny_models
