#!/usr/bin/env bash
# Train with one task for each GPU, and requeue until the run has finished. It needs no SSH.
# From the checkout:  sbatch scripts/slurm.sbatch RUN_FOLDER --data /imagenet [flags for train.py]
#
# HVDARTS_LAUNCHER   horovod (the default), or torchrun: each node then runs one torchrun, which
#                    starts a rank for each of its tasks. They connect on HVDARTS_PORT.
# HVDARTS_CONTAINER  a prefix for each task's command, to run it in a container:
#                    "apptainer exec --nv hvdarts.sif", or Pyxis's "--container-image=..." flags.
#                    The container must see the data and the run folder at the same paths.
# HVDARTS_MPI=pmix   start through PMIx, with a Horovod built with --mpi. Without it, task 0
#                    runs Horovod's rendezvous server on HVDARTS_PORT.
#
# --mem=0 asks for all of each node's memory. For part of a node, pass sbatch --mem=SIZE.
#
#SBATCH --job-name=hvdarts
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
[[ $# -ge 1 && $1 != -* ]] || { echo "usage: sbatch slurm.sbatch RUN_FOLDER [flags]" >&2; exit 2; }
run=$(realpath -m "$1")
shift
root=${HVDARTS_ROOT:-$SLURM_SUBMIT_DIR}
[[ -f $root/scripts/launch.py ]] ||
    { echo "error: $root is not an hvdarts checkout. Submit from one, or set HVDARTS_ROOT." >&2; exit 2; }
read -ra container <<<"${HVDARTS_CONTAINER:-}"
if ((${#container[@]})); then
    python=python3 torchrun=torchrun task=(hvdarts train)
else
    python=${HVDARTS_VENV:-$root/.venv}/bin/python
    torchrun=${python%/*}/torchrun task=("$python" "$root/train.py")
fi

launcher=${HVDARTS_LAUNCHER:-horovod}
if [[ -z ${HVDARTS_MPI:-} || $launcher == torchrun ]]; then
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    export HVDARTS_RENDEZVOUS=${address:-$first}:${HVDARTS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
fi
cpus=${SLURM_CPUS_PER_TASK:-1}
case $launcher in
    horovod) layout=(--mpi="${HVDARTS_MPI:-none}" --cpus-per-task="$cpus") ;;
    torchrun)
        nodes=${SLURM_JOB_NUM_NODES:-1} ranks=${SLURM_NTASKS_PER_NODE:-1}
        layout=(--mpi=none --ntasks="$nodes" --ntasks-per-node=1 --cpus-per-task=$((cpus * ranks)))
        start_timeout=3600
        [[ " $* " =~ \ --start[-_]timeout[\ =]([0-9]+) ]] && start_timeout=${BASH_REMATCH[1]}
        # With the static rendezvous, node 0 is the host. c10d would guess that from the host name.
        task=(sh -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' sh "$torchrun" --nnodes "$nodes"
            --nproc-per-node "$ranks" --rdzv-backend static --rdzv-endpoint "$HVDARTS_RENDEZVOUS"
            --rdzv-conf "timeout=$start_timeout" --no-python -- "${task[@]}")
        ;;
    *) echo "error: HVDARTS_LAUNCHER is $launcher. Set it to horovod or torchrun." >&2; exit 2 ;;
esac
# A container has no squeue to ask for the time limit.
SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)
HVDARTS_CONTROL_ROOT=$run # The only folder that a container is certain to see.
export SLURM_JOB_END_TIME HVDARTS_CONTROL_ROOT
[[ -d $run ]] || trap 'rmdir "$run" 2>/dev/null' EXIT # A refused job leaves nothing behind.
mkdir -p "$run" || exit 2

# Slurm hands the login shell's soft limits on to the job, and srun hands ours on to the tasks.
ulimit -S -l hard
if ((${SLURM_JOB_NUM_NODES:-1} > 1)) && [[ $(ulimit -l) != unlimited ]]; then
    echo "warning: locked memory (ulimit -l) is limited to $(ulimit -l) KiB, so NCCL may fail on" \
        "InfiniBand. Ask for LimitMEMLOCK=infinity on slurmd, or set NCCL_IB_DISABLE=1." >&2
fi

# After sbatch --export=NONE, srun would pass on none of the variables above.
"$python" "$root/scripts/launch.py" srun --export=ALL "${layout[@]}" --kill-on-bad-exit \
    ${container[@]+"${container[@]}"} "${task[@]}" --save "$run" "$@" &
wrapper=$!
trap 'kill -TERM $wrapper' TERM USR1
while true; do
    wait $wrapper
    code=$?
    kill -0 $wrapper 2>/dev/null || break # A trapped signal also ends the wait.
done

# A job that was cancelled, or stopped with the STOP file, stays stopped. A job that Slurm has
# pre-empted is requeued by Slurm itself.
if ((code == 75)) && [[ $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]] &&
    ! grep -q '"reason": "the STOP file"' "$run/status.json"; then
    echo "Stopped and saved; requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
