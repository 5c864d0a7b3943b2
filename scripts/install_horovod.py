#!/usr/bin/env python3
"""Build Horovod 0.28.1 against the installed torch, install it and test that it works.

Horovod's last release is source only and does not compile against torch 2.1 or later.
This script takes that release from the package index, checks its hash, makes the few
edits in `EDITS` and builds it. The wheel is cached, so a second run takes seconds.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_REQUIREMENTS = ("setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml", "cffi")

Edit = tuple[str, str, str]  # File, old text, new text.
EDITS: tuple[Edit, ...] = (
    # torch's headers need C++20. Gloo needs C++17, or one constant is defined twice.
    ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
    ("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
    # Without debug symbols the build is quicker and the library far smaller.
    ("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # With an empty rank list, Gloo never reports a stalled rank.
    ("horovod/common/gloo/gloo_controller.cc", "global_ranks_.reserve", "global_ranks_.resize"),
    # Gloo would ignore the chosen network interface and use the host's name instead, which
    # crashes where that name does not resolve, and cannot be reached where it means loopback.
    (
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "gloo_iface_ = global_context.gloo_iface_;",
    ),
)
# Beside a CUDA build of torch, Horovod turns CUDA on whenever it finds nvcc.
CPU_EDIT: Edit = (
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
    "set(Pytorch_CUDA FALSE)",
)
# libcuda.so is a link for developers, which a machine with only the driver may lack.
GPU_EDIT: Edit = ("horovod/torch/cuda_util.cc", "libcuda.so", "libcuda.so.1")

SMOKE_TEST = """
import horovod.torch as hvd, torch
hvd.init()
on_gpus = hvd.nccl_built() and torch.cuda.device_count() >= hvd.size()
device = torch.device("cuda", hvd.local_rank()) if on_gpus else torch.device("cpu")
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0], device=device), op=hvd.Sum).item()
if total != 3:
    raise SystemExit(f"1 + 2 came back as {total}")
if hvd.rank() == 0:
    print(f"two ranks summed 1 + 2 = {total:g} on {device.type}")
"""


class InstallError(Exception):
    """A problem that the user can fix; printed without a traceback."""


@dataclass(frozen=True)
class HorovodBuild:
    """The torch version, platform and options that a compiled Horovod wheel depends on."""

    torch: str
    cuda: str | None
    python: str
    machine: str
    nccl: bool
    mpi: bool
    gpu_archs: str

    @property
    def edits(self) -> tuple[Edit, ...]:
        return (*EDITS, GPU_EDIT if self.nccl else CPU_EDIT)

    @property
    def archs(self) -> list[int]:
        """Return the GPU compute capabilities to compile for, written as 86 for 8.6."""
        return [int(arch) for arch in (self.gpu_archs or "80,90").split(",")]

    @property
    def key(self) -> str:
        """Return a name that identifies this build's settings, such as "gloo.nccl.h<hash>".

        The name is used for the folder that caches the wheel, and as a suffix of the wheel's
        version, as in "0.28.1+gloo.nccl.h<hash>".
        """
        build_hash = hashlib.sha256(json.dumps([asdict(self), self.edits]).encode()).hexdigest()
        parts = ["gloo"]
        if self.nccl:
            parts.append("nccl")
        if self.mpi:
            parts.append("mpi")
        return ".".join([*parts, f"h{build_hash[:12]}"])


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--nccl",
        action=argparse.BooleanOptionalAction,
        help="Build GPU all-reduce. Default: when a GPU is visible, or the installed build has it.",
    )
    add(
        "--mpi",
        action=argparse.BooleanOptionalAction,
        help="Also build the MPI controller. Default: when the installed build has it.",
    )
    add("--gpu-archs", default="", help="Compute capabilities, as in 80,90. Default: torch's.")
    add("--source", type=Path, help=f"horovod-{VERSION}.tar.gz, on a machine with no index.")
    add("--cache-dir", type=Path, default=cache_home / "hvdarts" / "horovod", help="Wheel cache.")
    add("--force", action="store_true", help="Compile again even if the wheel is cached.")
    add("--build-only", action="store_true", help="Fill the cache, but install nothing.")
    add("--if-needed", action="store_true", help="Do nothing if this build is installed.")
    return parser.parse_args(argv)


def installed_key() -> str:
    """Return the part after "+" in the installed Horovod's version, or "" if there is none.

    In a Horovod built by install_horovod.py, that part identifies the build's settings.
    """
    try:
        return importlib.metadata.version("horovod").partition("+")[2]
    except importlib.metadata.PackageNotFoundError:
        return ""


def describe_build(args: argparse.Namespace) -> HorovodBuild:
    """Return the settings to build Horovod with, such as whether to include NCCL and MPI.

    Unless a flag in `args` says otherwise, the build keeps the installed Horovod's NCCL and MPI
    support. It also includes NCCL if a GPU is visible.
    """
    if importlib.util.find_spec("torch") is None:
        raise InstallError("torch is not installed. Run: pip install -r requirements.txt")
    import torch

    # A login node has no GPU; a later plain run there must not undo an earlier --nccl.
    installed = installed_key().split(".")
    nccl = (torch.cuda.is_available() or "nccl" in installed) if args.nccl is None else args.nccl
    if nccl and torch.version.cuda is None:
        raise InstallError(
            f"--nccl needs a CUDA build of torch, but torch {torch.__version__} is CPU only. "
            "Install a CUDA build, or pass --no-nccl."
        )
    if not all(arch.isdecimal() for arch in args.gpu_archs.split(",") if args.gpu_archs):
        raise InstallError(f"--gpu-archs {args.gpu_archs!r} is not a list of numbers like 80,90.")
    flags = (torch._C._cuda_getArchFlags() or "").split() if nccl else []
    torch_archs = ",".join(f[3:] for f in flags if f.startswith("sm_") and f[3:].isdigit())
    return HorovodBuild(
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        python=sys.implementation.cache_tag,
        machine="-".join([platform.machine(), *platform.libc_ver()]),
        nccl=nccl,
        mpi="mpi" in installed if args.mpi is None else args.mpi,
        gpu_archs=(args.gpu_archs or torch_archs) if nccl else "",
    )


def search_path() -> str:
    """Return PATH with this Python environment's programs first, even if it is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def require_system_packages(build: HorovodBuild) -> None:
    """Raise an InstallError that names any missing compiler, build tool or Python headers."""
    programs = {os.environ.get("CXX", "g++"): "g++", "make": "make", "cmake": "cmake"}
    if build.mpi:
        programs["mpicxx"] = "libopenmpi-dev openmpi-bin"
    missing = [pkg for name, pkg in programs.items() if not shutil.which(name, path=search_path())]
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("python3-dev")
    if missing:
        raise InstallError(
            "Compiling Horovod needs system packages that are missing. "
            f"On Debian or Ubuntu: apt-get install {' '.join(missing)}"
        )


def cuda_home() -> Path:
    """Return the folder of the CUDA toolkit, or raise an InstallError if nvcc is not found."""
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("HOROVOD_CUDA_HOME"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    for home in filter(None, [*homes, nvcc and Path(nvcc).resolve().parent.parent]):
        if Path(home, "bin", "nvcc").exists():
            return Path(home)
    raise InstallError(
        "NCCL support needs the CUDA toolkit, but nvcc was not found. Install it (on a cluster: "
        "module load cuda) and set CUDA_HOME, or pass --no-nccl to use one GPU at most."
    )


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def query_nvcc(nvcc: Path, flag: str) -> str:
    """Run nvcc with one flag, and return what it prints."""
    try:
        return subprocess.run([nvcc, flag], capture_output=True, text=True).stdout
    except OSError as error:
        raise InstallError(f"Cannot run {nvcc}: {error.strerror}. Check CUDA_HOME.") from None


def check_toolkit(build: HorovodBuild, nvcc: Path) -> None:
    """Check that nvcc matches torch's CUDA version and supports the requested GPU architectures.

    An unsupported architecture raises an InstallError. A different CUDA version only prints a
    warning, since Horovod uses its own copy of the CUDA runtime and usually still works.
    """
    release = re.search(r"release ((\d+)\.\d+)", query_nvcc(nvcc, "--version"))
    fix = f"Set CUDA_HOME to a CUDA {build.cuda} toolkit (on a cluster: module avail cuda)"
    if release and build.cuda and release[1] != build.cuda:
        same_major = release[2] == build.cuda.partition(".")[0]
        outlook = "That usually works" if same_major else "The build may fail, or fail on a GPU"
        warn(
            f"{nvcc} is CUDA {release[1]}, but torch {build.torch} was built with CUDA "
            f"{build.cuda}. {outlook}. {fix} to make them match."
        )
    known = {int(arch) for arch in re.findall(r"sm_(\d+)", query_nvcc(nvcc, "--list-gpu-code"))}
    unknown = [arch for arch in build.archs if arch not in known]
    if known and unknown:
        raise InstallError(
            f"{nvcc} cannot compile for GPU architecture {','.join(map(str, unknown))}. {fix}, "
            f"or pass --gpu-archs with some of {','.join(map(str, sorted(known)))}."
        )


def visible_gpus() -> dict[str, int]:
    """Map the name of each visible GPU model to its compute capability, written as 86 for 8.6."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    return {gpu.name: 10 * gpu.major + gpu.minor for gpu in gpus}


def check_gpus(build: HorovodBuild, gpus: dict[str, int]) -> None:
    """Warn if Horovod's kernels will not run on one of this machine's GPUs.

    This is not an error, since the build may be meant for other machines.
    """
    for name, gpu_arch in gpus.items():
        # Kernels run on later GPUs of their major version. Horovod also keeps PTX for the highest
        # architecture, which the driver compiles for any later GPU.
        native = any(arch // 10 == gpu_arch // 10 and arch <= gpu_arch for arch in build.archs)
        if not native and gpu_arch < max(build.archs):
            warn(
                f"This machine's {name} has architecture {gpu_arch}, but Horovod's kernels are for "
                f"{','.join(map(str, build.archs))} and will not run on it. To train here, add "
                f"{gpu_arch} to --gpu-archs, and use a torch and an nvcc that support it."
            )


def nvidia_wheel_folders() -> list[Path]:
    """Return the folders in which pip installed the CUDA libraries that torch loads."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return sorted(folder for root in roots for folder in Path(root).iterdir())


def compiler_flags() -> str:
    """Return $CXXFLAGS plus `-include` flags for three standard C++ headers.

    Horovod's source uses these headers without including them, which fails from GCC 13 on.
    """
    headers = ("cstdint", "stdexcept", "string")
    return " ".join([os.environ.get("CXXFLAGS", ""), *(f"-include {name}" for name in headers)])


def gpu_environment(build: HorovodBuild, scratch: Path) -> dict[str, str]:
    """Return the extra environment variables for compiling Horovod with CUDA and NCCL."""
    home = cuda_home()
    wheels = nvidia_wheel_folders()
    env = {
        "HOROVOD_CUDA_HOME": str(home),
        "CUDA_HOME": str(home),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, build.archs)),
        "PATH": os.pathsep.join([str(home / "bin"), search_path()]),
    }
    if not (home / "include" / "cusparse.h").exists():
        # A compiler-only toolkit lacks library headers that torch's own headers include.
        extra = " ".join(f"-idirafter {folder / 'include'}" for folder in wheels)
        env["CXXFLAGS"] = f"{compiler_flags()} {extra}"
    nccl = next((folder for folder in wheels if folder.name == "nccl"), None)
    if nccl and "HOROVOD_NCCL_HOME" not in os.environ:
        # Link to torch's own NCCL, so that one process never holds two versions.
        view = scratch / "nccl"
        (view / "lib").mkdir(parents=True)
        (view / "include").symlink_to(nccl / "include")
        (view / "lib" / "libnccl.so").symlink_to(nccl / "lib" / "libnccl.so.2")
        env["HOROVOD_NCCL_HOME"] = str(view)
    return env


def build_environment(build: HorovodBuild, scratch: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {
        "MAKEFLAGS": f"-j{min(cores, 16)}",
        **os.environ,
        "PATH": search_path(),
        "CXXFLAGS": compiler_flags(),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo without it.
        "HOROVOD_LOCAL_VERSION": build.key,
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if build.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
        **(gpu_environment(build, scratch) if build.nccl else {}),
    }


def pip(*arguments: str | Path, log: Path, env: dict[str, str] | None = None) -> None:
    """Run pip, and write its output to `log`. On failure, raise an InstallError with its errors."""
    command = [sys.executable, "-m", "pip", *map(str, arguments)]
    with log.open("w") as output:
        failed = subprocess.run(command, stdout=output, stderr=output, env=env).returncode
    if failed:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line[:300] for line in lines if re.search(r"\berror:", line, re.I)]
        excerpt = errors[:12] or lines[-12:]
        raise InstallError("\n".join([f"pip {arguments[0]} failed; see {log}.", *excerpt]))


def fetch_source(scratch: Path, log: Path) -> Path:
    # With the hash in a requirements file, pip checks it before it runs setup.py.
    pinned = scratch / "horovod.txt"
    pinned.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ("--no-deps", "--no-binary", "horovod", "--no-build-isolation")
    pip("download", *options, "-r", pinned, "-d", scratch, log=log)
    return scratch / f"horovod-{VERSION}.tar.gz"


def unpack(archive: Path, scratch: Path) -> Path:
    """Check the SHA-256 of Horovod's source archive, extract it, and return the source folder."""
    try:
        actual_hash = hashlib.sha256(archive.read_bytes()).hexdigest()
    except OSError as error:
        raise InstallError(f"Cannot read {archive}: {error.strerror}. Check --source.") from None
    if actual_hash != SHA256:
        raise InstallError(
            f"{archive} is not the Horovod {VERSION} release: its SHA-256 is {actual_hash}, not "
            f"{SHA256}. Fetch it again with: pip download --no-deps horovod=={VERSION}"
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def compile_wheel(build: HorovodBuild, source: Path | None, folder: Path, log: Path) -> None:
    """Fetch, patch and compile Horovod's source, and put the wheel into `folder`."""
    require_system_packages(build)
    if build.nccl:
        check_toolkit(build, cuda_home() / "bin" / "nvcc")
    with tempfile.TemporaryDirectory(prefix="horovod-") as name:
        scratch = Path(name)
        env = build_environment(build, scratch)
        tree = unpack(source or fetch_source(scratch, log), scratch)
        for file, old, new in build.edits:
            (tree / file).write_text((tree / file).read_text().replace(old, new))
        print(f"Compiling Horovod for torch {build.torch}: a few minutes. Log: {log}", flush=True)
        options = ("-v", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        pip("wheel", *options, "-w", scratch / "out", tree, log=log, env=env)
        wheel = next((scratch / "out").glob("*.whl"))
        shutil.copyfile(wheel, folder / "partial")
        (folder / "partial").replace(folder / wheel.name)


def run_smoke_test() -> None:
    """Run a two-rank all-reduce with the installed Horovod, and raise InstallError if it fails."""
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--start-timeout", "300"]
    command = [*launcher, "-np", "2", sys.executable, "-c", SMOKE_TEST]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode or "two ranks summed" not in result.stdout:
        raise InstallError(
            "Horovod is installed, but its two-rank all-reduce failed. Try --force. It printed:\n"
            + (result.stdout + result.stderr)[-3000:]
        )
    print("Horovod works:", result.stdout.rpartition("<stdout>:")[2].strip())


def install(args: argparse.Namespace) -> None:
    build = describe_build(args)
    if args.if_needed and installed_key() == build.key:
        return
    if build.nccl:
        check_gpus(build, visible_gpus())
    folder = args.cache_dir / build.key
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InstallError(f"Cannot make {folder}: {error.strerror}. Pass --cache-dir.") from None
    pip("install", *BUILD_REQUIREMENTS, log=folder / "install.log")
    if args.force or not any(folder.glob("*.whl")):
        compile_wheel(build, args.source, folder, folder / "build.log")
    wheel = next(folder.glob("*.whl"))
    print(f"Wheel: {wheel}", flush=True)
    if not args.build_only:
        pip("install", "--force-reinstall", "--no-deps", wheel, log=folder / "install.log")
        run_smoke_test()


def main(argv: list[str] | None = None) -> int:
    try:
        install(parse_arguments(argv))
    except InstallError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
