#!/bin/sh
# Unpacks Debian unstable's llama.cpp into DIR, beside the system and without root.
# It is months newer than conda-forge's, and has the AVX2 and AVX-512 kernels.
#
#   debian.sh DIR
set -eu
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../../setup/tools.sh"

keys=/usr/share/keyrings/debian-archive-keyring.gpg
# shellcheck disable=SC2016 # the format is apt's
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 2>/dev/null | grep '/debian/$' | head -n 1)
[ "$(uname -m)" = x86_64 ] && [ -n "$mirror" ] && [ -e "$keys" ] || die "Debian's llama.cpp can be got only on x86-64 Debian"

dir=${1:?usage: debian.sh DIR}
say "Unpacking Debian unstable's llama.cpp in $dir"
rm -rf "${dir:?}/apt" "${dir:?}/root" "${dir:?}/bin"
mkdir -p "$dir/apt/lists/partial" "$dir/apt/archives/partial" "$dir/apt/none" "$dir/root" "$dir/bin"
: >"$dir/apt/status"
echo "deb [signed-by=$keys] $mirror sid main" >"$dir/apt/sources.list"
private_apt() {
  apt-get -qq -o Dir::Etc::SourceList="$dir/apt/sources.list" -o Dir::Etc::SourceParts="$dir/apt/none" \
    -o Dir::State::Lists="$dir/apt/lists" -o Dir::State::status="$dir/apt/status" \
    -o Dir::Cache="$dir/apt" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
private_apt update
private_apt install -y --download-only --no-install-recommends llama.cpp-tools llama.cpp-tools-extra
for package in "$dir"/apt/archives/*.deb; do dpkg-deb -x "$package" "$dir/root"; done
rm -r "${dir:?}/apt"

# The programs need unstable's own C library, and look for ggml's back ends beside themselves.
patchelf=$tools/patchelf/bin/patchelf
[ -x "$patchelf" ] || conda_create "$tools/patchelf" patchelf
lib=$dir/root/usr/lib/x86_64-linux-gnu
find "$lib" -type f \( -name 'libllama*' -o -name 'libggml*' -o -name 'libmtmd*' \) -exec "$patchelf" --remove-rpath {} +
cp "$lib"/ggml/backends*/libggml-cpu-*.so "$dir/bin/"
for program in llama-perplexity llama-quantize llama-server; do
  "$patchelf" --set-interpreter "$lib/ld-linux-x86-64.so.2" --force-rpath --set-rpath "$lib:$lib/llama" \
    --output "$dir/bin/$program" "$dir/root/usr/bin/$program"
done
"$dir/bin/llama-server" --version
