#!/usr/bin/env bash
# Two hosts, simulated by network namespaces, must train, stop and finish a run whose folder only
# rank 0 can see. They connect as srun's tasks do, through Horovod's rendezvous server.
# Needs root and iproute2.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
python=${HVDARTS_VENV:-$root/.venv}/bin/python
work=$(mktemp -d) name=hvd$$
trap 'ip netns del ${name}0; ip netns del ${name}1; rm -rf "$work"' EXIT
mkdir "$work/disk"
for host in 0 1; do ip netns add $name$host; done
ip link add name wire netns ${name}0 type veth peer name wire netns ${name}1
for host in 0 1; do
    ip -n $name$host address add 10.77.0.$((host + 1))/24 dev wire
    ip -n $name$host link set wire up
    ip -n $name$host link set lo up
done

on_host() {
    local host=$1 hide=true
    shift
    [[ $host == 0 ]] || hide="mount -t tmpfs -o ro tmpfs $work/disk"
    SLURM_STEP_TASKS_PER_NODE="1(x2)" SLURM_STEP_NUM_TASKS=2 SLURM_NODEID=$host SLURM_PROCID=$host \
        SLURM_LOCALID=0 HVDARTS_RENDEZVOUS=10.77.0.1:29400 \
        ip netns exec "$name$host" sh -c "$hide"' && exec "$@"' sh "$python" "$root/train.py" \
        --recipe demo --epochs 1 --no-cuda --start-timeout 120 --timeout 60 --save "$work/disk/run" "$@"
}
on_both() {
    on_host 1 "$@" &
    on_host 0 "$@"
    wait $!
}

on_both --max-steps 20
on_both
grep -q "Resuming from" "$work/disk/run/log.txt"
grep -q '"reason": "1 epochs done"' "$work/disk/run/status.json"
echo "PASS: two hosts finished a run that only rank 0 could see"
