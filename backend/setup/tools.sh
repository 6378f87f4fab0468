# shellcheck shell=sh
# Sourced by every set-up script. What they install goes under $tools, and
# all that they say goes to stderr, so that stdout can carry a result.

tools=${REKINDLE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/rekindle-tools}
mkdir -p "$tools/models"
tools=$(cd "$tools" && pwd)

say() { printf '%s\n' "$*" >&2; }

die() {
  say "$*"
  exit 1
}

# absolute PATH prints a path that holds in any directory.
absolute() { printf '%s/%s\n' "$(cd "$(dirname "$1")" && pwd)" "$(basename "$1")"; }

# toml_string TEXT prints TEXT as a TOML string.
toml_string() { printf '"%s"' "$(printf '%s' "$1" | sed 's/[\\"]/\\&/g')"; }

# find_micromamba sets $micromamba, fetching the makers' release if none is installed.
find_micromamba() {
  micromamba=$(command -v micromamba || echo "$tools/micromamba")
  [ -x "$micromamba" ] && return
  advice="install micromamba (https://mamba.readthedocs.io, or 'brew install micromamba') and try again"
  case "$(uname -s) $(uname -m)" in
  "Linux x86_64") platform=linux-64 ;;
  "Linux aarch64") platform=linux-aarch64 ;;
  "Darwin x86_64") platform=osx-64 ;;
  "Darwin arm64") platform=osx-arm64 ;;
  *) die "micromamba is missing and has no release for $(uname -sm): $advice" ;;
  esac
  command -v curl >/dev/null || die "curl is missing: install it (apt install curl, dnf install curl), or $advice"
  url=${MICROMAMBA_RELEASE:-https://github.com/mamba-org/micromamba-releases/releases/latest/download}/micromamba-$platform
  say "Getting micromamba from $url"
  want=$(curl -fsSL "$url.sha256") || die "cannot download $url.sha256: $advice"
  curl -fsSL -o "$micromamba.part" "$url" || die "cannot download $url: $advice"
  got=$(sha256sum "$micromamba.part" 2>/dev/null || shasum -a 256 "$micromamba.part")
  if [ "${got%% *}" != "${want%% *}" ]; then
    rm "$micromamba.part"
    die "$url does not match its checksum: $advice"
  fi
  chmod +x "$micromamba.part"
  mv "$micromamba.part" "$micromamba"
}

# conda_create PREFIX SPEC... makes an environment from conda-forge, replacing a half-made one.
conda_create() {
  find_micromamba
  prefix=$1
  shift
  say "Installing $* in $prefix"
  rm -rf "$prefix"
  "$micromamba" create -y -q -r "$tools/mamba" -p "$prefix" --override-channels -c conda-forge "$@" >&2
}

# python_with REQUIREMENT... sets $python to the tools' own Python, with those packages.
python_with() {
  python=$tools/python/bin/python
  if [ ! -e "$tools/python/installed" ]; then
    conda_create "$tools/python" python=3.11 pip || die "cannot install Python from conda-forge; check the network"
    : >"$tools/python/installed"
  fi
  grep -qxF "$*" "$tools/python/installed" && return
  say "Installing $*"
  "$python" -m pip install -q --root-user-action ignore "$@" >&2 || die "pip cannot install $*; check the network"
  printf '%s\n' "$*" >>"$tools/python/installed"
}

# download_checkpoint NAME FOLDER SIZE sets $checkpoint to a folder with a model as its makers publish it.
download_checkpoint() {
  checkpoint=$tools/models/$2
  [ -e "$checkpoint/downloaded" ] && return
  python_with huggingface_hub
  say "Downloading $1 ($3)"
  "$python" -c '
import sys, huggingface_hub
for name in "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors".split():
    huggingface_hub.hf_hub_download(sys.argv[1], name, local_dir=sys.argv[2])
' "$1" "$checkpoint" >&2 || die "cannot download the model from Hugging Face; give your own with MODEL=PATH"
  : >"$checkpoint/downloaded"
}

# demo_checkpoint is download_checkpoint for the demo model.
demo_checkpoint() { download_checkpoint HuggingFaceTB/SmolLM2-135M-Instruct smollm2-135m "270 MB"; }
