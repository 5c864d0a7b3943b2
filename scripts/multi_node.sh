#!/usr/bin/env bash
# Train on several machines with horovodrun. Run it again to resume.
# Usage: scripts/multi_node.sh this-host:8,other-host:8 --data /imagenet [flags for train.py]
# Run it on the first host of the list: rank 0 runs there, and only rank 0 needs the run folder.
# Every host needs passwordless SSH from here, and the checkout and data at the same paths.
# horovodrun does not pass on CUDA_VISIBLE_DEVICES: see docs/clusters.md.
set -euo pipefail
[[ ${1:-} =~ ^[^:,]+:[0-9]+(,[^:,]+:[0-9]+)*$ ]] ||
    { echo "usage: $0 HOST:GPUS,HOST:GPUS [flags for train.py]" >&2; exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
bin=${HVDARTS_VENV:-$root/.venv}/bin
hosts=$1 ranks=0
shift
IFS=, read -ra entries <<<"$hosts"
for entry in "${entries[@]}"; do ranks=$((ranks + ${entry##*:})); done

exec "$bin/python" "$root/scripts/launch.py" "$bin/horovodrun" -np "$ranks" -H "$hosts" \
    ${INTERFACE:+--network-interfaces "$INTERFACE"} "$bin/python" -- "$root/train.py" "$@"
