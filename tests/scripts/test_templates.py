"""Tests of the Kubernetes, Docker and Slurm job templates that need no cluster."""

import os
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from hvdarts.utils.durations import parse_duration
from tests.support import ROOT, run, running_process, wait_until

# A typed list of the fields of the MPI Operator's v2beta1 API. It catches typos, but only a cluster
# has the real schema: kubectl apply --dry-run=server --validate=strict -f scripts/mpijob.yaml
MPIJOB_SPEC = {
    "launcherCreationPolicy": str,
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


def test_the_mpijob_has_known_fields_and_valid_pods():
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
        resources = pod["spec"]["containers"][0]["resources"]
        assert resources["requests"] == resources["limits"]
        assert {"cpu", "memory"} <= set(resources["requests"])
    assert spec["launcherCreationPolicy"] == "WaitForWorkersReady"
    arguments = replicas["Launcher"]["template"]["spec"]["containers"][0]["args"]
    assert (
        int(arguments[arguments.index("-np") + 1])
        == spec["slotsPerWorker"] * replicas["Worker"]["replicas"]
    )


def test_the_trainjob_fits_kubeflows_schema():
    models = pytest.importorskip(
        "kubeflow_trainer_api.models", reason="needs kubeflow-trainer-api, of requirements-dev.txt"
    )
    for document in yaml.safe_load_all((ROOT / "scripts/trainjob.yaml").read_text()):
        # The models refuse wrong types and missing fields, and drop the fields they do not know.
        model = getattr(models, f"TrainerV1alpha1{document['kind']}")
        assert model.from_dict(document).to_dict() == document


def test_the_trainjob_makes_a_valid_job_that_ends_on_bad_input():
    runtime, job = yaml.safe_load_all((ROOT / "scripts/trainjob.yaml").read_text())
    assert job["spec"]["runtimeRef"] == {
        "kind": runtime["kind"],
        "name": runtime["metadata"]["name"],
    }
    (node,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    batch_job = {"apiVersion": "batch/v1", "kind": "Job", **node["template"]}
    batch_job["metadata"]["name"] = node["name"]
    kubernetes_validate.validate(batch_job, "1.33", strict=True)
    assert batch_job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == [2]
    trainer = job["spec"]["trainer"]
    resources = trainer["resourcesPerNode"]
    assert resources["requests"] == resources["limits"]
    assert int(resources["limits"]["nvidia.com/gpu"]) == trainer["numProcPerNode"]


def fake_program(name, script):
    """Write a fake program that runs `script`, and return an environment with it first on PATH."""
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)
    return os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}


def mpijob_launcher(command, ssh="true"):
    Path("hostfile").write_text("first slots=8\nsecond slots=8\n")
    env = fake_program("ssh", ssh) | {"HVDARTS_RETRY_SECONDS": "0"}
    return [ROOT / "scripts/mpijob_launcher.sh", "hostfile", "sh", "-c", command], env


@pytest.mark.parametrize(
    ("codes", "starts"), [([75, 1, 0, 9], 3), ([75, 2, 0], 2), ([1] * 10 + [0], 10)]
)
def test_the_mpijob_restarts_after_stops_and_failures_but_not_bad_input(codes, starts):
    Path("codes").write_text("".join(f"{code}\n" for code in codes))
    command, env = mpijob_launcher('echo >>starts; exit $(sed -n "$(wc -l <starts)p" codes)')
    run(command, expect=codes[starts - 1], env=env)
    assert len(Path("starts").read_text()) == starts


def test_the_mpijob_waits_for_a_worker_and_ends_on_a_signal():
    command, env = mpijob_launcher(
        "echo >>starts; exec sleep 600", ssh='case "$*" in *second*) test -e back ;; esac'
    )
    with running_process(command, env=env) as launcher:
        wait_until(lambda: "Waiting for second" in Path("output.txt").read_text(), launcher)
        assert not Path("starts").exists()
        Path("back").touch()
        wait_until(lambda: Path("starts").exists() and Path("starts").read_text(), launcher)
        launcher.terminate()
        assert launcher.wait(30) == 75
    assert Path("starts").read_text() == "\n"


def docker_node(*arguments, expect=0, **variables):
    env = fake_program("docker", "printf '%s\\n' \"$@\"") | {"GPUS": "4", **variables}
    return run([ROOT / "scripts/docker_node.sh", *arguments], expect, env=env)


def test_the_docker_template_preserves_spaces_and_shell_characters_in_arguments():
    Path("my data").mkdir()
    lines = docker_node("my data", "run", "--note", "$(a b)").splitlines()
    assert f"{Path('my data').resolve()}:/data:ro" in lines and lines[-1] == "$(a b)"


def test_the_docker_template_keeps_the_users_groups():
    fake_program("id", '[ "$1" = -G ] && echo 100 44 7000 || echo 100')
    assert "--group-add\n44\n--group-add\n7000\n" in docker_node(".", "run")


@pytest.mark.parametrize("target", ["{}/all $(x)/ant", "../all $(x)/ant", "{}/all $(x)/ant/1.jpg"])
def test_the_docker_template_warns_of_symlinks_that_leave_the_data_folder(target):
    data, outside = Path("data").resolve(), Path("all $(x)").resolve()
    for folder in (data / "bee", outside / "ant"):
        folder.mkdir(parents=True)
    (outside / "ant/1.jpg").touch()
    (data / "wasp").symlink_to("bee")
    assert "warning" not in docker_node("data", "run")
    (data / "ant").symlink_to(target.format(data.parent))
    assert f"leads to {outside}/ant, which" in docker_node("data", "run")
    output = docker_node("data", "run", LINKED=str(outside))
    assert "warning" not in output and f"--data\n{data}\n" in output
    assert {f"{data}:{data}:ro", f"{outside}:{outside}:ro"} <= set(output.splitlines())
    assert "LINKED names 'absent'" in docker_node("data", "run", expect=2, LINKED="absent")


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_slurm_template_exports_its_environment_and_raises_the_memlock_limit(nodes):
    fake_program("squeue", "true")
    env = fake_program("srun", 'echo "srun $* with $(ulimit -l)"') | {
        "HVDARTS_ROOT": str(ROOT),
        "HVDARTS_VENV": sys.prefix,
        "HVDARTS_MPI": "pmix",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": str(nodes),
    }
    limited = 'ulimit -S -l 16 && ulimit -H -l 32 && exec bash "$0" run'
    output = run(["bash", "-c", limited, ROOT / "scripts/slurm.sbatch"], env=env)
    assert "srun --export=ALL " in output and output.endswith(" with 32\n")
    assert ("limited to 32 KiB" in output) == (nodes > 1)


def test_the_slurm_template_gives_each_node_one_torchrun_with_its_tasks_cores():
    fake_program("squeue", "true")
    fake_program("scontrol", "echo first")
    env = fake_program("srun", 'echo "$*"') | {
        "HVDARTS_ROOT": str(ROOT),
        "HVDARTS_CONTAINER": "apptainer exec x.sif",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "first,second,third",
        "SLURM_JOB_NUM_NODES": "3",
        "SLURM_NTASKS_PER_NODE": "8",
        "SLURM_CPUS_PER_TASK": "12",
    }
    command = ["bash", ROOT / "scripts/slurm.sbatch", "run", "--start-timeout", 77]
    output = run(command, env=env | {"HVDARTS_LAUNCHER": "torchrun"})
    assert "--ntasks=3 --ntasks-per-node=1 --cpus-per-task=96 " in output
    assert " sh torchrun --nnodes 3 --nproc-per-node 8 --rdzv-backend static " in output
    assert "x.sif sh -c PET_NODE_RANK=$SLURM_NODEID" in output and "timeout=77 " in output
    assert "first:20001" in output and "--no-python -- hvdarts train --save" in output
    assert "horovod or torchrun" in run(command, expect=2, env=env | {"HVDARTS_LAUNCHER": "mpi"})


def test_the_slurm_template_requeues_a_job_that_sees_only_the_run_folder():
    """The job can write only to the run folder, as in a container that mounts nothing else."""
    fake_program("squeue", "echo RUNNING")
    fake_program("scontrol", 'echo "scontrol $*"')
    stopped = """case $HVDARTS_CONTROL in "$PWD"/runs/x/*)
        echo '{"state": "stopped"}' |
        tee runs/x/status.json >"$HVDARTS_CONTROL/status.json" ;; esac"""
    env = fake_program("srun", stopped) | {"HVDARTS_ROOT": str(ROOT), "HVDARTS_VENV": sys.prefix}
    env |= {"HVDARTS_MPI": "pmix", "SLURM_JOB_ID": "7"}
    assert "scontrol requeue 7" in run(
        ["bash", ROOT / "scripts/slurm.sbatch", "runs/x"], 75, env=env
    )
    assert os.listdir("runs/x") == ["status.json"]


@pytest.mark.parametrize(
    ("driver", "code", "message"),
    [("580.65", 2, "torch==2.14.1"), ("550.54", 2, "torch==2.9.1"), ("470.1", 2, "470 is too old")],
)
def test_set_up_picks_a_torch_that_the_driver_can_run(driver, code, message):
    Path("venv/bin").mkdir(parents=True)
    fake_program("venv/bin/pip", "true")
    fake_program(
        "venv/bin/python", f'[ "$1" = -m ] || exec {sys.executable} "$@"; echo "$@"; exit 1'
    )
    env = fake_program("nvidia-smi", f"echo {driver}") | {"HVDARTS_VENV": "venv"}
    assert message in run([ROOT / "scripts/setup.sh"], code, env=env)


@pytest.mark.slow
def test_the_multi_node_template_trains_on_this_host():
    env = os.environ | {"HVDARTS_VENV": sys.prefix}
    assert "on 2 workers" in run(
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
def test_durations_parse_in_unit_and_slurm_formats(text, seconds):
    assert parse_duration(text) == seconds
