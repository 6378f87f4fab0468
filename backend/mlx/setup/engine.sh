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
