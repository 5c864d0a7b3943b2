#!/usr/bin/env bash
# The launcher pod's command in scripts/mpijob.yaml. It waits for the workers, runs the command
# through launch.py, and restarts it after a stop or a failure. The MPI Operator cannot do this: it
# does not tell exit codes apart, nor wait for a worker that is being replaced.
# Usage: scripts/mpijob_launcher.sh HOSTFILE COMMAND...
set -uo pipefail
(($# >= 2)) || { echo "usage: $0 HOSTFILE COMMAND..." >&2; exit 2; }
[[ -r $1 ]] || { echo "error: cannot read $1. Give the operator's host file first." >&2; exit 2; }
mapfile -t hosts < <(awk 'NF { print $1 }' "$1")
shift
pause=${HVDARTS_RETRY_SECONDS:-10} max_failures=10

signalled=0 child=''
trap 'signalled=1; kill -TERM $child 2>/dev/null' TERM INT

# Run a command to its end and forward signals to it. After a signal, exit instead of starting one.
run_child() {
    ((!signalled)) || exit 75
    "$@" &
    child=$!
    while true; do
        wait $child
        code=$?
        kill -0 $child 2>/dev/null || break # A trapped signal also ends the wait.
    done
    child=''
    return "$code"
}

failures=0
while true; do
    for host in "${hosts[@]}"; do
        until run_child ssh -q -o BatchMode=yes -o StrictHostKeyChecking=no -o ConnectTimeout=10 "$host" true; do
            echo "Waiting for $host to answer SSH. If its pod has failed, delete that pod."
            run_child sleep "$pause"
        done
    done
    run_child python3 "$(dirname "$0")/launch.py" "$@"
    case $code in
        0 | 2) exit "$code" ;;
        75) failures=0 ;;
        *) ((++failures < max_failures)) || exit "$code" ;;
    esac
    ((!signalled)) || exit "$code"
    echo "The run ended with exit code $code; starting it again."
    run_child sleep "$pause" # Lets a worker that is being evicted go first.
done
