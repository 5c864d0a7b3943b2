#!/usr/bin/env bash
# The launcher of scripts/mpijob.yaml: waits for the workers and runs the command through
# launch.py, again after a stop or a failure. The MPI Operator cannot tell exit codes apart, nor
# does it wait for a worker that is being replaced.
# Usage: scripts/mpijob_launcher.sh HOSTFILE COMMAND...
set -uo pipefail
(($# >= 2)) || { echo "usage: $0 HOSTFILE COMMAND..." >&2; exit 2; }
[[ -r $1 ]] || { echo "error: cannot read $1. Give the operator's host file first." >&2; exit 2; }
mapfile -t hosts < <(awk 'NF { print $1 }' "$1")
shift
pause=${HVDARTS_RETRY_SECONDS:-10} most_failures=10

signalled=0 child=''
trap 'signalled=1; kill -TERM $child 2>/dev/null' TERM INT

# Runs a command to its end, while signals reach it. After a signal, nothing more is started.
attend() {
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
        until attend ssh -q -o BatchMode=yes -o StrictHostKeyChecking=no -o ConnectTimeout=10 "$host" true; do
            echo "Waiting for $host to answer SSH. If its pod has failed, delete that pod."
            attend sleep "$pause"
        done
    done
    attend python3 "$(dirname "$0")/launch.py" "$@"
    case $code in
        0 | 2) exit "$code" ;;
        75) failures=0 ;;
        *) ((++failures < most_failures)) || exit "$code" ;;
    esac
    ((!signalled)) || exit "$code"
    echo "The run ended with exit code $code; starting it again."
    attend sleep "$pause" # Lets a worker that is being evicted go first.
done
