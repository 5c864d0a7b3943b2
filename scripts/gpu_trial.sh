#!/usr/bin/env bash
# Test and benchmark a GPU machine before a long job. It needs no network, and at most 8 minutes.
# Usage: scripts/gpu_trial.sh [--cpu] OUT.json
# It uses $PYTHON, or else the environment that scripts/setup.sh made, or else python3.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${HVDARTS_VENV:-$root/.venv}/bin/python
[[ -x $python ]] || python=python3
exec "${PYTHON:-$python}" "$root/benchmarks/gpu_trial.py" "$@"
