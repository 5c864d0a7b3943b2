#!/usr/bin/env bash
# Set up if needed, then lint, type-check and test. --slow adds the long tests; other
# arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" --dev
PATH=$(cd "${HVDARTS_VENV:-$root/.venv}" && pwd)/bin:$PATH
cd "$root"

selection=(-m "not slow")
if [[ ${1:-} == --slow ]]; then
    selection=()
    shift
fi
ruff check .
ruff format --check .
lint-imports
mypy
pytest "${selection[@]}" "$@"
