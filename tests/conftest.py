"""Fixtures and pytest hooks that all tests share."""

import faulthandler
import os
import signal
import sys
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import TINY, TwoRanks, train_in_process, write_photos

GPU_TEST_SECONDS = 90
SHARED_RANKS = TwoRanks()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Must be set before Triton is imported.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.real_stderr = os.dup(2)  # Output is not being captured at this point.


def pytest_collection_modifyitems(items):
    # Tests that use `two_ranks` run first and one after another, so that they share one launch.
    items.sort(key=lambda item: "two_ranks" not in item.fixturenames)
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Clear the user's hvdarts and Slurm variables, and make every process use one thread.

    With one thread, results can be compared bit for bit between processes.
    """
    for name in [name for name in os.environ if name.startswith(("HVDARTS_DATA", "SLURM_"))]:
        del os.environ[name]
    os.environ.update(XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), OMP_NUM_THREADS="1")
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def gpu_test_timeout(request):
    """Dump all stacks and end pytest if a GPU test that is not marked slow hangs.

    This uses SIGALRM, since hvdarts's watchdog already uses faulthandler's timer.
    """
    if "gpu" in request.keywords and "slow" not in request.keywords:
        faulthandler.register(signal.SIGALRM, file=request.config.real_stderr, chain=True)
        signal.alarm(GPU_TEST_SECONDS)
    yield
    signal.alarm(0)


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    """Run each test with its temporary folder as the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def two_ranks():
    """Yield a function that runs a list of hvdarts commands on two Horovod ranks."""
    with closing(SHARED_RANKS):
        yield SHARED_RANKS


def pytest_runtest_teardown(nextitem):
    """End the two shared ranks unless the next test needs them, since idle ranks use CPU time."""
    if not (nextitem and "two_ranks" in nextitem.fixturenames):
        SHARED_RANKS.close()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Return a folder with 63 training and 21 validation JPEGs in three classes."""
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    """Return the path of a small checkpoint that was trained on the `photos` fixture."""
    folder = tmp_path_factory.mktemp("trained")
    train_in_process(
        *TINY, "--data", photos, "--epochs", 8, "--color-jitter", 0, "--auxiliary", "--save", folder
    )
    return folder / "checkpoint.pth.tar"
