#!/bin/sh
# Gets the coding agents that the tests run as clients, from their makers' npm packages.
set -eu
. "$(dirname "$0")/../../../backend/setup/tools.sh"

agents="@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5"
[ "$agents" != "$(cat "$tools/agents/installed" 2>/dev/null)" ] || exit 0
if ! command -v npm >/dev/null; then
  conda_create "$tools/node" nodejs || die "cannot install Node from conda-forge; check the network"
  PATH=$tools/node/bin:$PATH
fi
say "Installing $agents in $tools/agents"
rm -rf "$tools/agents"
mkdir -p "$tools/agents/bin"
# shellcheck disable=SC2086 # a list
npm install --prefix "$tools/agents" --ignore-scripts --no-audit --no-fund --loglevel error $agents >&2 || die "npm cannot install $agents; check the network"
# Each has its program in a package for this platform, which runs without Node.
for name in claude codex opencode; do
  program=$(find "$tools/agents/node_modules" -type f -name "$name" -size +10000 | grep -v -e '-musl/bin/opencode' | sort | head -n 1)
  [ -n "$program" ] || die "npm has no $name for $(uname -sm)"
  ln -s "$program" "$tools/agents/bin/$name"
done
echo "$agents" >"$tools/agents/installed"
