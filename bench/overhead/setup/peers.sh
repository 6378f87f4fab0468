#!/bin/sh
# Installs the proxies that rekindle is measured beside. Quick the second time.
set -eu
# shellcheck source=backend/setup/tools.sh
. "$(dirname "$0")/../../../backend/setup/tools.sh"
peers=$tools/peers
mkdir -p "$peers"

# Debian's package is unpacked, not installed: that needs no root and starts no service.
if [ ! -x "$peers/nginx" ]; then
  if installed=$(PATH=$PATH:/usr/sbin command -v nginx); then
    ln -sf "$installed" "$peers/nginx"
  else
    say "Unpacking Debian's nginx in $peers"
    (cd "$peers" && apt-get download -q nginx >&2 && dpkg-deb -x nginx_*.deb nginx-package && rm nginx_*.deb) ||
      die "cannot get nginx; run apt-get update, or install it yourself (brew install nginx)"
    ln -sf nginx-package/usr/sbin/nginx "$peers/nginx"
  fi
fi

if [ ! -e "$peers/python/installed" ]; then
  conda_create "$peers/python" python=3.11 uv || die "cannot install Python from conda-forge; check the network"
  say "Installing LiteLLM and vllm-router"
  "$peers/python/bin/uv" pip install -q --compile-bytecode --python "$peers/python/bin/python" 'litellm[proxy]==1.108.*' vllm-router==0.1.17 >&2 ||
    die "cannot install LiteLLM and vllm-router; check the network"
  : >"$peers/python/installed"
fi
