# shellcheck shell=sh disable=SC2154 # tools.sh sets $tools

# install_vllm_mlx installs the pinned vllm-mlx under $tools/vllm-mlx: for Metal on a Mac, else for the CPU.
# It has an environment of its own because it needs an older mlx-lm than `rekindle engine mlx` does.
install_vllm_mlx() {
  [ -e "$tools/vllm-mlx/installed" ] && return
  mlx="mlx[cpu]==0.32.5"
  [ "$(uname -s)" != Darwin ] || mlx="mlx==0.32.5"
  conda_create "$tools/vllm-mlx" python=3.11 pip libopenblas || die "cannot install Python from conda-forge; check the network"
  pip_install() {
    "$tools/vllm-mlx/bin/python" -m pip install -q --root-user-action ignore "$@" >&2 ||
      die "pip cannot install vllm-mlx; it needs Linux or Apple silicon, and the network"
  }
  # Text needs only these. Its full list adds gigabytes for video, audio and a web page.
  pip_install "$mlx" "mlx-lm<0.32" fastapi uvicorn psutil prometheus-client mcp jsonschema pillow requests pytz \
    tabulate llguidance lm-format-enforcer python-multipart
  pip_install --no-deps vllm-mlx==0.6.0 mlx-vlm==0.8.6
  : >"$tools/vllm-mlx/installed"
}
