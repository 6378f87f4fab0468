# shellcheck shell=sh disable=SC2154
# Sourced after backend/setup/tools.sh, with $here set to this folder.

# find_server sets $server: LLAMA_SERVER if given, else conda-forge's build.
find_server() {
  if [ -n "${LLAMA_SERVER:-}" ]; then
    server=$(command -v "$LLAMA_SERVER") && [ -f "$server" ] && [ -x "$server" ] ||
      die "LLAMA_SERVER=$LLAMA_SERVER is not a program; give the path of llama-server, or leave it out"
    server=$(absolute "$server")
    return
  fi
  server=$tools/llamacpp/bin/llama-server
  "$server" --version >/dev/null 2>&1 && return
  # On Linux the solver would take gigabytes of CUDA; on a Mac its choice uses Metal.
  build='*'
  [ "$(uname -s)" = Darwin ] || build='cpu*'
  conda_create "$tools/llamacpp" "llama.cpp=9222=$build" ||
    conda_create "$tools/llamacpp" "llama.cpp=*=$build" ||
    die "cannot get llama.cpp from conda-forge; install it ('brew install llama.cpp') and give LLAMA_SERVER=llama-server"
}

python_with_gguf() { python_with numpy gguf==0.17.1; }

# find_model sets $model: MODEL if given, else the demo model.
find_model() {
  if [ -n "${MODEL:-}" ]; then
    [ -f "$MODEL" ] && [ "$(head -c 4 "$MODEL")" = GGUF ] ||
      die "MODEL=$MODEL is not a GGUF file; give the path of one, or leave it out"
    model=$(absolute "$MODEL")
    return
  fi
  model=$tools/models/smollm2-135m-f16.gguf
  [ -e "$model" ] && return
  demo_checkpoint
  python_with_gguf
  "$python" "$here/smollm_to_gguf.py" "$checkpoint" "$model.part" >&2
  mv "$model.part" "$model"
}
