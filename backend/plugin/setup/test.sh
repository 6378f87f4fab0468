#!/bin/sh
# Gets the Python that the store's client is tested with.
set -eu
. "$(dirname "$0")/../../setup/tools.sh"

python_with pip
