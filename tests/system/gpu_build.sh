#!/usr/bin/env bash
# Horovod must compile with NCCL and MPI. Needs nvcc, Open MPI and a CUDA build of torch; no GPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
python=${HVDARTS_VENV:-$root/.venv}/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" "$root/scripts/install_horovod.py" --nccl --mpi --gpu-archs 80,90 --build-only --cache-dir "$work"
"$python" -m pip install --quiet --no-deps --target "$work/site" "$work"/*/*.whl
PYTHONPATH=$work/site "$python" -c 'import horovod.torch as hvd; assert hvd.nccl_built() and hvd.mpi_built()'
grep -qF libcuda.so.1 "$work"/site/horovod/torch/mpi_lib_v2*.so
echo "PASS: Horovod compiles with NCCL and MPI"
