#!/bin/sh
# Gets the S3 server that the shared tier's tests run against.
set -eu
. "$(dirname "$0")/../../../backend/setup/tools.sh"

spec=seaweedfs=4.18
[ "$(cat "$tools/seaweedfs/installed" 2>/dev/null)" = "$spec" ] && exit
conda_create "$tools/seaweedfs" "$spec" || die "cannot install $spec from conda-forge; check the network"
echo "$spec" >"$tools/seaweedfs/installed"
