#!/bin/sh
# Gets the browser that the dashboard's test drives: the one that CHROMIUM names, one on PATH, or Debian's.
set -eu
. "$(dirname "$0")/../../../backend/setup/tools.sh"

if [ -n "${CHROMIUM:-}" ]; then
  command -v "$CHROMIUM" >/dev/null || die "CHROMIUM=$CHROMIUM is no program; give a browser's path, or unset it"
  exit
fi
for name in chromium chromium-browser google-chrome; do
  command -v "$name" >/dev/null && exit
done

[ "$(uname -s)" != Darwin ] ||
  die "The dashboard's test needs Chrome or Chromium. Install one and name it: export CHROMIUM='/Applications/Google Chrome.app/Contents/MacOS/Google Chrome'"
advice="install it (sudo apt install chromium, sudo dnf install chromium), or give its path in CHROMIUM"
{ [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; } || die "The dashboard's test needs Chromium: $advice"
say "Installing chromium"
export DEBIAN_FRONTEND=noninteractive
{ apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-inter; } >&2 || die "apt-get cannot install chromium: $advice"
