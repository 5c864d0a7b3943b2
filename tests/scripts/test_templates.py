"""The wrapper and the job templates, as far as they can be checked without a cluster."""

import os
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from scripts import launch
from tests.support import ROOT, WRAPPER, run, started, wait_until
from utils.durations import parse_duration

# The fields and types that Kubeflow's mpi-operator publishes for v2beta1, in its swagger.json.
MPIJOB_SPEC = {
    "mpiImplementation": str,
    "mpiReplicaSpecs": dict,
    "runPolicy": dict,
    "slotsPerWorker": int,
    "sshAuthMountPath": str,
}
RUN_POLICY = {
    "activeDeadlineSeconds": int,
    "backoffLimit": int,
    "cleanPodPolicy": str,
    "schedulingPolicy": dict,
    "ttlSecondsAfterFinished": int,
}
REPLICA_SPEC = {"replicas": int, "restartPolicy": str, "template": dict}


def test_the_mpijob_fits_the_published_schemas():
    job = yaml.safe_load((ROOT / "scripts/mpijob.yaml").read_text())
    spec, replicas = job["spec"], job["spec"]["mpiReplicaSpecs"]
    assert (job["apiVersion"], job["kind"], set(replicas)) == (
        "kubeflow.org/v2beta1",
        "MPIJob",
        {"Launcher", "Worker"},
    )
    for values, schema in (
        (spec, MPIJOB_SPEC),
        (spec["runPolicy"], RUN_POLICY),
        *((r, REPLICA_SPEC) for r in replicas.values()),
    ):
        assert {key: type(value) for key, value in values.items()}.items() <= schema.items()
    for replica in replicas.values():
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": job["metadata"],
            **replica["template"],
        }
        kubernetes_validate.validate(pod, "1.33", strict=True)
    arguments = replicas["Launcher"]["template"]["spec"]["containers"][0]["args"]
    assert (
        int(arguments[arguments.index("-np") + 1])
        == spec["slotsPerWorker"] * replicas["Worker"]["replicas"]
    )


def test_horovodrun_gets_gloo_unless_the_user_chose():
    assert launch.with_launcher_defaults(["bin/horovodrun", "-np", "2"])[1:3] == [
        "--gloo",
        "--start-timeout",
    ]
    assert "--gloo" not in launch.with_launcher_defaults(["horovodrun", "--mpi"])
    assert launch.with_launcher_defaults(["python", "x"]) == ["python", "x"]


def test_the_wrapper_passes_on_other_commands_codes_and_signals():
    run([*WRAPPER, "sh", "-c", "exit 7"], expect=7)
    assert "no-such-program" in run([*WRAPPER, "no-such-program"], expect=2)
    with started([*WRAPPER, "sh", "-c", "touch up; exec sleep 600"]) as wrapper:
        wait_until(Path("up").exists, wrapper)
        wrapper.terminate()
        assert wrapper.wait(30) == launch.STOPPED


def test_the_docker_template_keeps_odd_paths_whole():
    Path("my data").mkdir()
    Path("docker").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    Path("docker").chmod(0o755)
    env = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "GPUS": "4"}
    lines = run(
        [ROOT / "scripts/docker_node.sh", "my data", "run", "--note", "$(a b)"], env=env
    ).splitlines()
    assert f"{Path('my data').resolve()}:/data:ro" in lines and lines[-1] == "$(a b)"


@pytest.mark.slow
def test_the_multi_node_template_trains_on_this_host():
    env = os.environ | {"HVDARTS_VENV": sys.prefix}
    assert "2 worker(s)" in run(
        [ROOT / "scripts/multi_node.sh", "localhost:2", "--max-steps", 1, "--no-cuda"], env=env
    )


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("30", 1800),
        ("1.5h", 5400),
        ("2:03", 123),
        ("1:02:03", 3723),
        ("1-2", 93600),
        ("1-0:02", 86520),
    ],
)
def test_times_in_our_forms_and_slurms(text, seconds):
    assert parse_duration(text) == seconds
