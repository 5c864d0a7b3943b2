#!/usr/bin/env bash
# Create .venv (or $HVDARTS_VENV) with everything that hvdarts needs. Returns at once if the
# environment is up to date.
# Usage: scripts/setup.sh [--dev] [flags for install_horovod.py, such as --nccl]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${HVDARTS_VENV:-$root/.venv}
python=${PYTHON:-python3}
lists=("$root/requirements.txt")
if [[ ${1:-} == --dev ]]; then
    lists+=("$root/requirements-dev.txt")
    shift
fi
stamp=$venv/.hvdarts-setup-${#lists[@]}

fail() { echo "error: $*" >&2; exit 2; }

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

package_contents() {
    local path
    for path in "$root"/*/__init__.py; do
        [[ $path == "$root/tests/__init__.py" ]] || echo "${path%/*}"
    done
    printf '%s\n' "$root"/{cli.py,genotypes.py,infer.py,search.py,train.py,version.py,py.typed}
}

fingerprint() {
    package_contents
    cat "${lists[@]}" "$root/scripts/install_horovod.py" "$root/scripts/setup.sh"
    find "$venv"/lib/python*/site-packages -maxdepth 1 \( -name 'torch-*' -o -name 'horovod-*' \) | sort
    if has_gpu; then echo gpu; fi
}

if [[ $# == 0 && -f $stamp && $(cat "$stamp") == "$(fingerprint | cksum)" ]]; then
    exit 0
fi

[[ -x $venv/bin/pip ]] && python=$venv/bin/python
missing=()
if ! command -v "$python" >/dev/null; then
    missing+=(python3 python3-venv python3-dev)
else
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$("$python" -V) is too old. Set PYTHON to a Python 3.11 or later."
    [[ -x $venv/bin/pip ]] || "$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    [[ -f $("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        missing+=(python3-dev)
fi
command -v "${CXX:-g++}" >/dev/null || missing+=(g++)
for program in make cmake; do
    command -v $program >/dev/null || missing+=("$program")
done
if ((${#missing[@]})); then
    fail "System packages are missing. On Debian or Ubuntu: apt-get install ${missing[*]}"
fi

[[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
tested=()
if ! compgen -G "$venv/lib/python*/site-packages/torch-*" >/dev/null; then
    tested=(torch==2.14.1 torchvision==0.29.1)
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null |
        sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p' || true)
    driver=${driver:-${HVDARTS_DRIVER:-580}} # On a login node, set it to the GPU nodes' driver.
    driver=${driver%%.*}
    [[ $driver =~ ^[0-9]+$ ]] || fail "HVDARTS_DRIVER must be a driver's version, such as 550."
    if [[ $(uname -m) == aarch64 ]] && ! has_gpu; then
        tested=(torch==2.9.1 torchvision==0.24.1) # A small build without CUDA.
    elif ((driver < 525)); then
        fail "The NVIDIA driver $driver is too old for torch 2.9 and later. Install 525 or later."
    elif ((driver < 580)); then # It cannot run CUDA 13, and this release is built for 12.8.
        tested=(torch==2.9.1 torchvision==0.24.1)
        [[ $(uname -m) == x86_64 ]] || tested+=(--extra-index-url https://download.pytorch.org/whl/cu128)
    fi
fi
echo "Installing Python packages into $venv; this takes a few minutes. Log: $venv/setup.log"
if ! "$venv/bin/python" -m pip install "${tested[@]}" "${lists[@]/#/-r}" >"$venv/setup.log" 2>&1; then
    tail -n 15 "$venv/setup.log" >&2
    fail "pip could not install the requirements; see $venv/setup.log."
fi
"$venv/bin/python" "$root/scripts/install_horovod.py" --if-needed "$@"

# The `hvdarts` command for this checkout, with no build step between an edit and its effect.
printf '#!/usr/bin/env bash\nexec %q %q "$@"\n' "$(cd "$venv" && pwd)/bin/python" "$root/cli.py" >"$venv/bin/hvdarts"
chmod +x "$venv/bin/hvdarts"
# Other programs, mypy and editors need a folder named hvdarts on the path, so lay the checkout out
# as a wheel does. An hvdarts that pip installed into this environment takes precedence.
rm -rf "$venv/checkout"
mkdir -p "$venv/checkout/hvdarts"
package_contents | xargs -d '\n' ln -s -t "$venv/checkout/hvdarts"
ln -s "$root/hvdarts.py" "$venv/checkout/hvdarts/__init__.py"
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
(cd "$venv/checkout" && pwd) >"$packages/hvdarts-checkout.pth"
fingerprint | cksum >"$stamp"
echo "Ready. To use it in this shell: source $venv/bin/activate"
