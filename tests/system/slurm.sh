#!/usr/bin/env bash
# On a private one-node Slurm, the template's two-task job must hit its time limit, requeue
# itself and finish; a pre-empted job must save and come back; a cancelled one must save and stay
# cancelled. A study run as an array must produce its table.
# Needs root and Debian's slurm-wlm and munge. Takes about ten minutes.
# HVDARTS_LAUNCHER=torchrun tests that launcher.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
work=$(mktemp -d)
chmod 755 "$work"
daemons=()
trap 'scancel --me 2>/dev/null; kill "${daemons[@]}"; wait; cat "$work"/*.out; rm -rf "$work"' EXIT
export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
CONF
mkdir "$work/state" "$work/spool"
mungekey --create --keyfile "$work/munge.key"
munged -F --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munged.pid" --seed-file "$work/munge.seed" 2>"$work/munged.log" &
daemons+=($!)

await() {
    for _ in $(seq 600); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 1
    done
    echo "FAIL: never saw: $*"
    exit 1
}
submit() {
    (cd "$root" && sbatch --parsable --nodes=1 --ntasks-per-node=2 --gres=none --cpus-per-task=1 \
        --export=SLURM_CONF,HVDARTS_VENV,HVDARTS_LAUNCHER \
        --time="$2" --output="$work/$1.out" scripts/slurm.sbatch "$work/$1" --recipe demo --no-cuda "${@:3}")
}
shows() { scontrol show job "$1" | grep -q "$2"; }
counts() { [[ $(grep -c "$2" "$work/$1.out") -ge $3 ]]; }

await test -S "$work/munge.socket"
slurmctld -D 2>"$work/slurmctld.log" &
daemons+=($!)
slurmd -D 2>"$work/slurmd.log" &
daemons+=($!)
await sh -c 'sinfo -h -o %t | grep -q idle'

cat >"$work/study.toml" <<STUDY
recipe = "demo"
cuda = false
num_workers = 0
seeds = 1
[rows.Searched]
search = { epochs = 1, train_fraction = 0.1 }
train = { epochs = 8 }
[rows.Random]
search = { recipe = "random" }
train = { epochs = 1 }
data = "$root/loaders/sample"
STUDY
array=$(cd "$root" && sbatch --parsable --array=1-2 --gres=none --cpus-per-task=1 --time=1 \
    --export=SLURM_CONF,HVDARTS_VENV --output="$work/study-%a.out" \
    scripts/study.sbatch "$work/study.toml" "$work/study")
for task in 1 2; do await shows "${array}_$task" JobState=COMPLETED; done
shows "${array}_1" "Restarts=[1-9]"
[[ $(cut -d, -f1 "$work/study/table.csv" | grep -c train-0-0) == 2 ]]
echo "PASS: a study as an array, with a task that was requeued"

job=$(submit limited 1 --epochs 12)
await shows "$job" JobState=COMPLETED
grep -q "Stopped by the time limit" "$work/limited.out"
grep -q '"finished"' "$work/limited/status.json"
shows "$job" "Restarts=[1-9]"
[[ $(wc -l <"$work/limited/metrics.jsonl") == 12 ]]

job=$(submit preempted 10 --epochs 100)
await counts preempted "step 1/63" 1
sbatch --partition=high --ntasks=2 --output=/dev/null --wrap true
await counts preempted "Resuming from" 1
scancel "$job"
await counts preempted "Stopped by" 2
await shows "$job" JobState=CANCELLED
echo "PASS: time limit, requeue, pre-emption and cancellation on Slurm"
