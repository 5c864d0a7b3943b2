#!/usr/bin/env bash
# Train on every GPU of this machine, in Docker. Run it again to resume.
# Usage: scripts/docker_node.sh DATA RUN_FOLDER [flags for train.py]
# `docker stop hvdarts` saves first. The exit code is that of scripts/launch.py.
# LINKED=/a:/b also mounts these folders, read-only, for symbolic links that lead out of DATA.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 DATA RUN_FOLDER [flags for train.py]" >&2; exit 2; }
[[ -d $1 ]] || { echo "error: $1 is not a folder. Give the data set first." >&2; exit 2; }
mkdir -p "$2"
data=$(realpath "$1") run=$(realpath "$2")
shift 2

options=() visible=() inside=/data
for group in $(id -G); do options+=(--group-add "$group"); done
IFS=: read -ra linked <<<"${LINKED:-}"
if ((${#linked[@]})); then
    # Symbolic links work in the container only if every folder is mounted at its host path.
    inside=$data visible=("$data")
    for folder in "${linked[@]}"; do
        [[ -d $folder ]] ||
            { echo "error: LINKED names '$folder', which is not a folder. Correct it." >&2; exit 2; }
        folder=$(realpath -s -- "$folder")
        [[ $folder == "$data" ]] || options+=(--volume "$folder:$folder:ro")
        visible+=("$folder")
    done
fi

is_within() {
    local path=$1 folder
    shift
    for folder; do [[ $path/ != "$folder"/* ]] || return 0; done
    return 1
}

# Prints FOLDER//TARGET for the links in the data. Links to files give only their target's folder,
# so that a million such links give only a few records.
list_links() {
    find "$data" -type l -printf '%Y%h//%l\0' 2>/dev/null |
        sed -zn 's|^d||p; t; /^f/ { s|^f||; s|[^/]*$||; p; }' | sort -zu
}

while IFS= read -rd '' record; do
    from=${record%%//*} target=${record#*//}
    if [[ $target != /* ]]; then
        target=$(realpath -sm -- "$from/$target")
        ! is_within "$target" "$data" || continue
    fi
    ! is_within "$target" ${visible[@]+"${visible[@]}"} || continue
    echo "warning: a symbolic link in $from leads to ${target%/}, which the container cannot see." \
        "Add that folder, or one above it, to LINKED (as in LINKED=/a:/b)." >&2
    break
done < <(list_links)

exec docker run --rm --name "${NAME:-hvdarts}" --gpus all --ipc host --ulimit memlock=-1 \
    --stop-timeout 300 --user "$(id -u):$(id -g)" "${options[@]}" \
    --volume "$data:$inside:ro" --volume "$run:/runs/job" --env XDG_CACHE_HOME=/runs/job/.cache \
    "${IMAGE:-hvdarts}" \
    horovodrun -np "${GPUS:-$(nvidia-smi -L | wc -l)}" \
    python -- train.py --data "$inside" --save /runs/job "$@"
