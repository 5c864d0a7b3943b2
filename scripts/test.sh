#!/usr/bin/env bash
# Set up if needed, then lint, type-check and test. --slow adds the long tests; other
# arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" --dev
venv=$(cd "${HVDARTS_VENV:-$root/.venv}" && pwd)
PATH=$venv/bin:$PATH
cd "$root"

selection=(-m "not slow")
if [[ ${1:-} == --slow ]]; then
    selection=()
    shift
fi
ruff check .
ruff format --check .
# Both checkers read the folder named hvdarts that setup.sh made.
(cd "$venv/checkout" && lint-imports --config "$root/pyproject.toml" --no-cache)
MYPYPATH=$venv/checkout mypy &
types=$!
# Where PYTHONDONTWRITEBYTECODE is set, every launched rank would compile the source again.
python -m compileall -q ./*.py config exchange inference loaders models nas runfolder runtime \
    tools training utils
# Most tests use one core, or wait. A GPU is best left to one process.
nvidia-smi -L >/dev/null 2>&1 || selection+=(-n auto --maxprocesses 4 --dist worksteal)
pytest "${selection[@]}" "$@"
wait $types
