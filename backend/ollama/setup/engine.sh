# shellcheck shell=sh disable=SC2154
# Sourced after backend/setup/tools.sh.

ollama_version=0.40.4

# build_ollama SERVER sets $ollama to a build of its makers' module, with that llama-server as its runner.
build_ollama() {
  ollama=$tools/ollama/bin/ollama
  if ! go version -m "$ollama" 2>/dev/null | grep -q "github.com/ollama/ollama.v$ollama_version"; then
    say "Building Ollama $ollama_version, which takes a few minutes"
    GOBIN=$tools/ollama/bin CGO_ENABLED=1 go install "github.com/ollama/ollama@v$ollama_version" >&2 ||
      die "cannot build Ollama; it needs the network, gcc and g++"
  fi
  mkdir -p "$tools/ollama/lib/ollama"
  ln -sf "$1" "$tools/ollama/lib/ollama/llama-server"
}
