#!/usr/bin/env bash
# Set up if needed, then train on the embedded sample with two ranks. Flags go to train.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
PATH=${HVDARTS_VENV:-$root/.venv}/bin:$PATH

device=()
if (($({ nvidia-smi -L 2>/dev/null || true; } | wc -l) < 2)); then
    device=(--no-cuda) # Each rank needs a separate GPU.
fi
exec python "$root/scripts/launch.py" horovodrun -np 2 \
    python -- "$root/train.py" --recipe demo "${device[@]}" "$@"
