#!/usr/bin/env bash
# Train on every GPU of this machine, in Docker. Run it again to resume.
# Usage: scripts/docker_node.sh DATA RUN_FOLDER [flags for train.py]
# `docker stop hvdarts` saves first. The exit code is that of scripts/launch.py.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 DATA RUN_FOLDER [flags for train.py]" >&2; exit 2; }
[[ -d $1 ]] || { echo "error: $1 is not a folder. Give the data set first." >&2; exit 2; }
mkdir -p "$2"
data=$(realpath "$1") run=$(realpath "$2")
shift 2

exec docker run --rm --name "${NAME:-hvdarts}" --gpus all --ipc host --ulimit memlock=-1 \
    --stop-timeout 300 --user "$(id -u):$(id -g)" \
    --volume "$data:/data:ro" --volume "$run:/runs/job" --env XDG_CACHE_HOME=/runs/job/.cache \
    "${IMAGE:-hvdarts}" \
    horovodrun -np "${GPUS:-$(nvidia-smi -L | wc -l)}" \
    python train.py --data /data --save /runs/job "$@"
