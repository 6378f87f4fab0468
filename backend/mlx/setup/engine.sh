# shellcheck shell=sh disable=SC2154 # tools.sh sets $tools

# install_mlx installs the pinned mlx-lm under $tools/mlx: for Metal on a Mac, else for the CPU.
install_mlx() {
  [ -e "$tools/mlx/installed" ] && return
  mlx="mlx[cpu]==0.32.5"
  [ "$(uname -s)" != Darwin ] || mlx="mlx==0.32.5"
  conda_create "$tools/mlx" python=3.11 pip libopenblas || die "cannot install Python from conda-forge; check the network"
  "$tools/mlx/bin/python" -m pip install -q --root-user-action ignore "$mlx" mlx-lm==0.32.2 >&2 ||
    die "pip cannot install mlx-lm; it needs Linux or Apple silicon, and the network"
  : >"$tools/mlx/installed"
}

# demo_model PYTHON sets $model to $MODEL, or else to the demo model in the type that suits this machine.
demo_model() {
  model=${MODEL:-}
  if [ -z "$model" ]; then
    demo_checkpoint
    model=$checkpoint
    if [ "$(uname -s)" = Linux ]; then # a CPU multiplies only float32 quickly
      model=$checkpoint-f32
      if [ ! -e "$model/converted" ]; then
        rm -rf "$model"
        "$1" -m mlx_lm convert --hf-path "$checkpoint" --mlx-path "$model" --dtype float32 >&2
        : >"$model/converted"
      fi
    fi
  elif [ -e "$model" ]; then
    model=$(absolute "$model")
  fi
}

# demo_config KIND COMMAND... prints a config with one backend, on port 8000.
demo_config() {
  printf '[[backend]]\nurl = "http://127.0.0.1:8000"\nkind = "%s"\ncommand = [\n' "$1"
  shift
  for arg; do
    printf '  %s,\n' "$(toml_string "$arg")"
  done
  echo ']'
}
