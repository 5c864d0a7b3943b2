#!/usr/bin/env bash
# Build the CPU image with buildah, train the demo in it as a user with no passwd entry, stop it
# with SIGTERM on the way, and let it finish. Needs root, buildah and 30 GB of disk.
# Without BASE (an image name), debootstrap makes one. Arguments go to `buildah build`.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
buildah=(buildah --root "$work/storage" --runroot "$work/state" --storage-driver vfs)
export BUILDAH_ISOLATION=chroot

if [[ -z ${BASE:-} ]]; then
    [[ -n ${ROOTFS:-} ]] || debootstrap --variant=minbase bookworm "${ROOTFS:=$work/rootfs}" >/dev/null
    empty=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$empty" "$ROOTFS" /
    "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$empty"
    "${buildah[@]}" commit --quiet "$empty" "${BASE:=localhost/base}"
fi
"${buildah[@]}" build "$@" --tag hvdarts-cpu --build-arg VARIANT=cpu \
    --build-arg BUILD_IMAGE="$BASE" --build-arg RUNTIME_IMAGE="$BASE" "$root"

container=$("${buildah[@]}" from hvdarts-cpu)
install -d -m 777 "$work/runs"
inside=("${buildah[@]}" run --user 4321:4321 --volume "$work/runs:/runs" "$container" --)
"${inside[@]}" sh -c '! ls /etc/ssh/ssh_host_* 2>/dev/null && horovodrun --check-build' | grep '\[X\]'
read -ra entry < <("${buildah[@]}" inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container"; echo)
job=("${entry[@]}" horovodrun -np 2 hvdarts train --recipe demo --save runs/demo)

# The entry point gets SIGTERM once the first epoch is saved, as `docker stop` would send it.
# shellcheck disable=SC2016
"${inside[@]}" sh -c '"$@" & job=$!
    while [ ! -s runs/demo/metrics.jsonl ] && kill -0 $job; do sleep 1; done
    kill -TERM $job; wait $job; test $? = 75' sh "${job[@]}"
grep -q '"stopped"' "$work/runs/demo/status.json"
"${inside[@]}" "${job[@]}"
python3 -c 'import json, sys
status = json.load(open(sys.argv[1]))
assert status["state"] == "finished" and status["best_top1"] >= 80, status' "$work/runs/demo/status.json"
echo "PASS: the CPU image stopped cleanly, resumed and trained the demo"
