#!/bin/sh
# Runs vLLM with LMCache's server and its disk tier, in one process group.
#
#   lmcache.sh DEVICE DIR PORT HTTP_PORT VLLM_ARGUMENT...
#
# DEVICE is cpu or gpu. On a CPU, the KV passes through /dev/shm/lmcache_l1_pool_rekindle_PORT, which kill -9 leaves behind.
# SERVER_FLAGS has more flags for LMCache's server.
set -eu
# shellcheck source=backend/setup/tools.sh
. "$(dirname "$0")/../../../backend/setup/tools.sh"
device=$1 dir=$2 port=$3 http_port=$4
shift 4
bin=$tools/rivals/lmcache-$device/bin

export LMCACHE_TRACK_USAGE=false DO_NOT_TRACK=1
# Its memory tier holds every prompt of a round. On a GPU the server reaches vLLM's KV through CUDA.
transfer="--l1-size-gb 16"
if [ "$device" = cpu ]; then
  export LMCACHE_MP_TRANSFER_MODE=engine_driven
  transfer="--l1-size-gb 2 --supported-transfer-mode engine_driven --shm-name rekindle_$port --no-l1-use-lazy"
fi

# shellcheck disable=SC2086 # a list
"$bin/lmcache" server --host 127.0.0.1 --port "$port" --http-host 127.0.0.1 --http-port "$http_port" --disable-observability \
  $transfer --eviction-policy LRU --chunk-size 256 --l2-adapter "{\"type\":\"fs_native\",\"base_path\":$(toml_string "$dir")}" ${SERVER_FLAGS:-} &
# vLLM's connector waits for the server.
exec "$bin/python" -m vllm.entrypoints.cli.main serve "$@" --kv-transfer-config "{
  \"kv_connector\": \"LMCacheMPConnector\", \"kv_role\": \"kv_both\",
  \"kv_connector_module_path\": \"lmcache.integration.vllm.lmcache_mp_connector\",
  \"kv_connector_extra_config\": {\"lmcache.mp.host\": \"tcp://127.0.0.1\", \"lmcache.mp.port\": $port}
}"
