#!/bin/sh
# Runs a llama-server with hearth in front of it, in one process group.
#
#   hearth.sh PORT ENGINE_URL SLOT_DIR ENGINE_COMMAND...
set -eu
# shellcheck source=backend/setup/tools.sh
. "$(dirname "$0")/../../../backend/setup/tools.sh"
port=$1 url=$2 slots=$3
shift 3

"$@" &
# hearth gives up on an engine that is still loading.
until curl -fs --noproxy '*' -o /dev/null "$url/health"; do
  kill -0 $!
  sleep 0.1
done
exec "$tools/rivals/hearth/bin/hearth" serve --upstream "$url" --host 127.0.0.1 --port "$port" --cache-dir "$slots" --max-cache-gb 200
