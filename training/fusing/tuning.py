"""Compiling the kernels and choosing their tiles, shared among the ranks and kept in a cache."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from exchange.world import World
from models import kernels
from models.kernels.compiling import compile_all
from models.kernels.launching import Launch
from models.kernels.tiles import TUNED, Tiles
from utils.files import write_atomically
from utils.machine import usable_cores

SECONDS = 30  # After this, only a kernel's first candidate is still compiled.
PROGRAMS, REPEATS = (128, 256, 512, 1024, 2048), 8


def _own_place(run_folder: Path) -> Path | None:
    """It holds code, so it must be this user's alone."""
    around = [run_folder.parent] * (not os.path.ismount(run_folder))
    for place in (p / f".hvdarts-kernels-{os.getuid()}" for p in (*around, run_folder)):
        with suppress(OSError):
            place.mkdir(0o700, parents=True, exist_ok=True)
            found = place.lstat()
            if found.st_uid == os.getuid() and not found.st_mode & 0o022:
                return place
    return None


def use_cache(run_folder: Path | None) -> Path:
    """Beside the run folder, which is writable and outlasts a container; a home may be neither."""
    if not os.environ.get("TRITON_CACHE_DIR"):
        if not (place := run_folder and _own_place(run_folder.resolve())):
            place = Path(tempfile.mkdtemp(prefix="hvdarts-kernels-"))
            atexit.register(shutil.rmtree, place, ignore_errors=True)
        os.environ["TRITON_CACHE_DIR"] = str(place)
    return Path(os.environ["TRITON_CACHE_DIR"])


def gpu() -> tuple[str, int]:
    """Its name, and its capability as Triton writes it."""
    major, minor = torch.cuda.get_device_capability()
    return torch.cuda.get_device_name(), 10 * major + minor


def seconds_of(launch: Launch, tiles: Tiles) -> float:
    launch.run(tiles)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(3_000_000)  # Cycles in which the host gets ahead, so that it is not timed.
    start.record()
    for _ in range(REPEATS):
        launch.run(tiles)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / REPEATS


class Tuner:
    """Its steps hold no collective, so that a rank which fails in one can still tell the others."""

    def __init__(
        self, launches: list[Launch], cache: Path, world: World, progress: Callable[[], None]
    ) -> None:
        import triton

        self.kinds = {launch.kind: launch for launch in reversed(launches)}
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.world, self.progress, self.started = world, progress, time.time()
        sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
        about = repr((gpu(), triton.__version__, [path.read_bytes() for path in sources]))
        self.file = cache / f"tiles-{hashlib.sha256(about.encode()).hexdigest()[:16]}.json"
        self.known: dict[str, Tiles] = {}
        with suppress(OSError, ValueError, TypeError):  # Then they are tuned again.
            self.known = {k: Tiles(*v) for k, v in json.loads(self.file.read_bytes()).items()}

    def unknown(self) -> set[str]:
        return self.kinds.keys() - self.known.keys()

    def _compile(self, wanted: list[tuple[str, Tiles, float | None]]) -> list[str | None]:
        jobs = [self.kinds[kind].job(tiles, deadline) for kind, tiles, deadline in wanted]
        processes = max(usable_cores() // self.world.local_size, 1)
        return compile_all(jobs, gpu()[1], processes, self.progress)

    def tune_share(self, unknown: list[str]) -> dict[str, Tiles]:
        """The fastest tiles for this rank's share of the kinds that any rank lacks."""
        from triton.runtime.errors import OutOfResources

        own = unknown[self.world.rank :: self.world.size]
        options = {kind: self.kinds[kind].candidates() for kind in own}
        wanted: list[tuple[str, Tiles, float | None]] = [(k, options[k][0], None) for k in own]
        wanted += [(k, tiles, self.started + SECONDS) for k in own for tiles in options[k][1:]]
        causes = {job[:2]: cause for job, cause in zip(wanted, self._compile(wanted), strict=True)}
        best = {}
        for kind in own:
            launch, times = self.kinds[kind].on(self.device), dict[Tiles, float]()
            if cause := causes[kind, options[kind][0]]:
                raise RuntimeError(cause)
            for tiles in options[kind]:
                if times and causes[kind, tiles]:
                    continue
                for programs in PROGRAMS if launch.adds_up else [tiles.programs]:
                    with suppress(OutOfResources):
                        tried = tiles._replace(programs=programs)
                        times[tried] = seconds_of(launch, tried)
            if not times:
                raise RuntimeError(f"{launch.kernel.__name__} needs more than this GPU has")
            best[kind] = min(times, key=times.__getitem__)
            self.progress()
            del launch
        return best

    def adopt(self, found: dict[str, Tiles], here: set[str]) -> None:
        """`here` are the kinds that this rank has compiled. Its machine compiles the rest."""
        world = self.world
        share = sorted(found)[world.local_rank :: world.local_size]
        for cause in self._compile([(k, found[k], None) for k in share if k not in here]):
            if cause:
                raise RuntimeError(cause)
        self.known |= found
        TUNED.update(self.known)
        if found and world.local_rank == 0:
            with suppress(OSError):
                write_atomically(self.file, json.dumps(self.known))
