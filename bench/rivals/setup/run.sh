#!/bin/sh
# Runs the benchmarks that match a pattern, and prints the table of their rows. The set-up scripts come first.
#
#   run.sh PATTERN
#
# bench/table/README.md lists the settings.
set -eu
cd "$(dirname "$0")/../../.."
pattern=$1

mkdir -p .demo
backend/llamacpp/setup/demo.sh >.demo/llamacpp.toml
table=$PWD/.demo/table-$(date +%Y%m%d-%H%M%S).md
if [ -n "${TRACES:-}" ]; then
  [ -d "$TRACES" ] || { echo "TRACES=$TRACES is no folder; bench/table/README.md says where to get the traces" >&2; exit 1; }
  TRACES=$(cd "$TRACES" && pwd) # each benchmark runs in its package's folder
  export TRACES
fi

case $pattern in
Table*) set -- -benchtime 1x ./backend/plugin ./cache ./bench/table ./e2e ;;
*) set -- ./... ;;
esac
{
  printf '%s, %s cores' "$(sed -n 's/^model name\s*: //p' /proc/cpuinfo | head -n 1)" "$(nproc)"
  [ -z "${REKINDLE_BENCH_GPU:-}" ] || printf ', %s' "$REKINDLE_BENCH_GPU"
  printf '. Medians, with their range.\n\n'
} >"$table"
echo "Rows are saved as they come, in $table"

status=0
REKINDLE_BENCH_CONFIG=$PWD/.demo/llamacpp.toml REKINDLE_BENCH_TABLE=$table \
  go test -tags e2e -p 1 -run '^$' -bench "$pattern" -timeout 0 "$@" || status=$?
if grep -q '^|' "$table"; then
  printf '\n%s\n\nSaved in %s\n' "$(cat "$table")" "$table"
else
  rm "$table"
fi
exit $status
