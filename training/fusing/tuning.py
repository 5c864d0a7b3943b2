"""Compiles the kernels' candidate tiles, and times them to choose the fastest."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from hvdarts.models.kernels.compiling import Job, compile_all
from hvdarts.models.kernels.launching import Launch
from hvdarts.models.kernels.tiles import Tiles

SECONDS = 30  # The time for compiling further candidates, once every kind has its first one.
PROGRAMS, REPEATS = (128, 256, 512, 1024, 2048), 8


def capability_of(device: torch.device) -> int:
    """Return a GPU's compute capability as Triton writes it, such as 90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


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


def first_launch_per_key(launches: list[Launch]) -> dict[str, Launch]:
    """Return the first launch with each tuning key. Tuning times only these launches."""
    return {launch.kind: launch for launch in reversed(launches)}


def distinct_variants(launches: list[Launch]) -> list[Launch]:
    """Return one launch for each pair of tuning key and sizes, since each is compiled apart."""
    return list({(launch.kind, launch.sizes): launch for launch in launches}.values())


class Tuner:
    def __init__(self, device: torch.device, processes: int, progress: Callable[[], None]) -> None:
        self.device, self.processes, self.progress = device, processes, progress

    def tune(self, launches: list[Launch], share: int, shares: int) -> dict[str, Tiles]:
        """Return the fastest tiles for one share of the kinds, and leave their code in the cache.

        A kind is timed on its first launch. Its tiles are then compiled for all its image sizes.
        """
        first_launches = first_launch_per_key(launches)
        own = [first_launches[kind] for kind in sorted(first_launches)[share::shares]]
        usable = self._compile_candidates(own)
        best = {launch.kind: self._fastest(launch, usable[launch.kind]) for launch in own}
        variants = [launch for launch in distinct_variants(launches) if launch.kind in best]
        self._require([launch.job(best[launch.kind]) for launch in variants])
        return best

    def _compile(self, jobs: list[Job]) -> list[str | None]:
        return compile_all(jobs, capability_of(self.device), self.processes, self.progress)

    def _require(self, jobs: list[Job]) -> None:
        for cause in self._compile(jobs):
            if cause:
                raise RuntimeError(cause)

    def _compile_candidates(self, launches: list[Launch]) -> dict[str, list[Tiles]]:
        """Return each kind's candidates that are worth timing. The first one must compile."""
        self._require([launch.job(launch.candidates()[0]) for launch in launches])
        deadline = time.time() + SECONDS
        usable = {launch.kind: launch.candidates()[:1] for launch in launches}
        others = [(launch, tiles) for launch in launches for tiles in launch.candidates()[1:]]
        causes = self._compile([launch.job(tiles, deadline) for launch, tiles in others])
        for (launch, tiles), cause in zip(others, causes, strict=True):
            if cause is None:
                usable[launch.kind].append(tiles)
        return usable

    def _fastest(self, recorded: Launch, compiled: list[Tiles]) -> Tiles:
        """Time a launch with each of these tiles. Only this launch's operands are allocated."""
        from triton.runtime.errors import OutOfResources

        launch, times = recorded.on(self.device), dict[Tiles, float]()
        spare = [tiles for tiles in launch.candidates() if tiles not in compiled]
        for tiles in compiled + spare:
            if times and tiles in spare:  # These serve only if none of the others fits the GPU.
                break
            for programs in PROGRAMS if launch.adds_up else [tiles.programs]:
                with suppress(OutOfResources):
                    tried = tiles._replace(programs=programs)
                    times[tried] = seconds_of(launch, tried)
            self.progress()
        if not times:
            raise RuntimeError(f"{launch.kernel.__name__} needs more than this GPU has")
        return min(times, key=times.__getitem__)
