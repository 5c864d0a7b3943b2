#!/usr/bin/env bash
# Run tests on the lowest versions that requirements.txt and the extras of pyproject.toml allow.
# Activate the development environment first. The lowest versions go into a second environment,
# $LOWEST_VENV or a temporary one, which takes all other packages from the first. That includes
# torch and torchvision, because Horovod is compiled against them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
lowest=${LOWEST_VENV:-$work/venv}

python - >"$work/pins.txt" <<'PYTHON'
import tomllib
from pathlib import Path

extras = tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"]
for line in sum(extras.values(), Path("requirements.txt").read_text().splitlines()):
    if not line.startswith(("#", "torch", "horovod")):
        name, bound = line.split(">=")
        print(f"{name}=={bound}")
PYTHON

[[ -d $lowest ]] || python -m venv "$lowest"
packages=$("$lowest/bin/python" -c 'import site; print(site.getsitepackages()[0])')
python -c 'import sys; print(*sys.path[1:], sep="\n")' >"$packages/development.pth"
ln -sf "$(command -v horovodrun)" "$(command -v torchrun)" "$lowest/bin/"
"$lowest/bin/python" -m pip install --quiet --only-binary :all: --requirement "$work/pins.txt"
cat "$work/pins.txt"
"$lowest/bin/python" -m pytest "$@"
