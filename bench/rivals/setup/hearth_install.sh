# shellcheck shell=sh disable=SC2154 # tools.sh sets $tools, and python_with sets $python

install_hearth() {
  [ -e "$tools/rivals/hearth/installed" ] && return
  command -v curl >/dev/null || die "curl is missing: install it (apt install curl, dnf install curl)"
  say "Installing hearth"
  "$python" -m venv --clear "$tools/rivals/hearth"
  "$tools/rivals/hearth/bin/pip" install -q hearth-llm==0.1.1 >&2 || die "pip cannot install hearth; check the network"
  : >"$tools/rivals/hearth/installed"
}
