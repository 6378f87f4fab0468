# shellcheck shell=sh disable=SC2154
# Sourced after backend/setup/tools.sh, with $here set to this folder.

# find_server sets $server: LLAMA_SERVER if given, else a current build. It fails if it has none to get.
find_server() {
  if [ -n "${LLAMA_SERVER:-}" ]; then
    server=$(command -v "$LLAMA_SERVER") && [ -f "$server" ] && [ -x "$server" ] ||
      die "LLAMA_SERVER=$LLAMA_SERVER is not a program; give the path of llama-server, or leave it out"
    server=$(absolute "$server")
    return
  fi
  server=$tools/llamacpp-current/bin/llama-server
  "$server" --version >/dev/null 2>&1 || "$here/debian.sh" "$tools/llamacpp-current" >&2
}

# find_older_server sets $server to conda-forge's build, whose slot files have no checkpoints, draft or images.
find_older_server() {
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

# write_tiny_models puts the test models in $tools/models.
write_tiny_models() {
  python_with_gguf
  # Running tests may have the models mapped, so they are written only when their recipe changes.
  recipe=$(cksum <"$here/tiny_models.py")
  [ "$recipe" != "$(cat "$tools/models/tiny-gguf.recipe" 2>/dev/null)" ] || return 0
  "$python" "$here/tiny_models.py" "$tools/models" >&2
  echo "$recipe" >"$tools/models/tiny-gguf.recipe"
}

# find_model sets $model: MODEL if given, else the demo model.
find_model() {
  case ${MODEL:-} in
  "")
    model=$tools/models/smollm2-135m-q8_0.gguf
    [ -e "$model" ] && return
    demo_checkpoint
    python_with_gguf
    "$python" "$here/smollm_to_gguf.py" "$checkpoint" "$model.part" >&2
    mv "$model.part" "$model"
    ;;
  hybrid | sliding | qwen35)
    write_tiny_models
    model=$tools/models/$MODEL.gguf
    ;;
  *)
    [ -f "$MODEL" ] && [ "$(head -c 4 "$MODEL")" = GGUF ] ||
      die "MODEL=$MODEL is not a GGUF file; give the path of one, or hybrid, sliding or qwen35, or leave it out"
    model=$(absolute "$MODEL")
    ;;
  esac
}
