#!/bin/sh
# Replaces dist/ with the packages of this checkout. `make dist` runs it, and gives it COMMIT.
set -eu
cd "$(dirname "$0")/.."
. backend/setup/tools.sh

[ -x "$tools/goreleaser/bin/goreleaser" ] ||
  conda_create "$tools/goreleaser" --no-deps goreleaser=2.11 || die "cannot install goreleaser from conda-forge; check the network"
python_with hatchling==1.33.0
version=$("$python" -m hatchling version)

rm -rf dist
# The flag is in the environment so that the wheels' builds get it too, and find their packages compiled.
GOFLAGS="$(go env GOFLAGS) -trimpath" PYTHON=$python VERSION=$version \
  "$tools/goreleaser/bin/goreleaser" release --snapshot --config release/goreleaser.yaml --timeout 2h
mv dist/work/*.tar.gz dist/work/*.deb dist/work/*.whl dist/work/SHA256SUMS dist
rm -r dist/work
ls dist
