#!/usr/bin/env bash
# Run a study as a Slurm array, with one job of the study per task and one node per task. A task
# that reaches its time limit saves and is requeued. Each task that ends updates the study's table.
# From the checkout, with N the number of jobs that hvdarts study --dry-run lists:
#   sbatch --array=1-N scripts/study.sbatch study.toml RUN_FOLDER [--launcher "horovodrun -np 4"]
# With --launcher, ask for one GPU per rank: sbatch --gres=gpu:4 --cpus-per-task=48.
#
#SBATCH --job-name=hvdarts-study
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
[[ $# -ge 2 && -n ${SLURM_ARRAY_TASK_ID:-} ]] ||
    { echo "usage: sbatch --array=1-N study.sbatch STUDY.toml RUN_FOLDER [flags]" >&2; exit 2; }
root=${HVDARTS_ROOT:-$SLURM_SUBMIT_DIR}
[[ -f $root/cli.py ]] ||
    { echo "error: $root is not an hvdarts checkout. Submit from one, or set HVDARTS_ROOT." >&2; exit 2; }
PATH=${HVDARTS_VENV:-$root/.venv}/bin:$PATH
unset SLURM_STEP_NUM_TASKS # Inherited if sbatch was run in a shell that srun started.

python "$root/cli.py" study "$1" --save "$2" --job "$SLURM_ARRAY_TASK_ID" "${@:3}" &
study=$!
trap 'kill -TERM $study' TERM USR1
while true; do
    wait $study
    code=$?
    kill -0 $study 2>/dev/null || break # A trapped signal also ends the wait.
done

# A task that was cancelled stays stopped, and Slurm itself requeues one that it has pre-empted.
task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
if ((code == 75)) && [[ $(squeue -h -j "$task" -o %T) == RUNNING ]]; then
    echo "Stopped and saved; requeueing task $task."
    scontrol requeue "$task"
fi
exit "$code"
