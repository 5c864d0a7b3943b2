"""Tunes Triton kernels: compiles each with several tile sizes, and picks the fastest by timing."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from hvdarts.models.kernels.compiling import CompileJob, compile_all
from hvdarts.models.kernels.launching import KernelLaunch
from hvdarts.models.kernels.tiles import TileConfig

EXTRA_COMPILE_SECONDS = 30  # The time limit for compiling candidates other than the defaults.
PROGRAM_COUNTS = (128, 256, 512, 1024, 2048)  # The numbers of programs tried for reduction kernels.
REPEATS = 8  # Launches per timing.


def compute_capability(device: torch.device) -> int:
    """Return a GPU's compute capability as an integer, such as 90 for 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def time_launch(launch: KernelLaunch, tiles: TileConfig) -> float:
    """Return the mean GPU time of a Triton kernel call with the given tile sizes, in seconds."""
    launch.run(tiles)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU idles for this many cycles while the host queues the launches, so only they are timed.
    torch.cuda._sleep(3_000_000)
    start.record()
    for _ in range(REPEATS):
        launch.run(tiles)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / REPEATS


def first_launch_per_key(launches: list[KernelLaunch]) -> dict[str, KernelLaunch]:
    """Group Triton kernel calls by their `tuning_key`, and return the first call of each group.

    Calls with the same key differ only in batch or image size, so tuning one of them is enough.
    """
    return {launch.tuning_key: launch for launch in reversed(launches)}


def distinct_variants(launches: list[KernelLaunch]) -> list[KernelLaunch]:
    """Deduplicate Triton kernel calls, so that each variant of a kernel is compiled only once."""
    # The size arguments matter because Triton may specialise a kernel on them.
    return list({(launch.tuning_key, launch.sizes): launch for launch in launches}.values())


class TileTuner:
    """Finds the fastest tile sizes for Triton kernel calls, by timing candidates on one GPU."""

    def __init__(self, device: torch.device, processes: int, progress: Callable[[], None]) -> None:
        self.device, self.processes, self.progress = device, processes, progress

    def tune(self, launches: list[KernelLaunch], share: int, shares: int) -> dict[str, TileConfig]:
        """Find the fastest tile sizes for the Triton kernel calls in `launches`, and compile them.

        The calls are divided among `shares` ranks, and this rank tunes part number `share`. Returns
        a dict from each tuned call's `tuning_key` to its best tile sizes.
        """
        first_launches = first_launch_per_key(launches)
        assigned = [first_launches[key] for key in sorted(first_launches)[share::shares]]
        usable = self._compile_candidates(assigned)
        best = {
            launch.tuning_key: self._fastest(launch, usable[launch.tuning_key])
            for launch in assigned
        }
        variants = [launch for launch in distinct_variants(launches) if launch.tuning_key in best]
        self._compile_or_raise([launch.to_job(best[launch.tuning_key]) for launch in variants])
        return best

    def _compile(self, jobs: list[CompileJob]) -> list[str | None]:
        return compile_all(jobs, compute_capability(self.device), self.processes, self.progress)

    def _compile_or_raise(self, jobs: list[CompileJob]) -> None:
        for cause in self._compile(jobs):
            if cause:
                raise RuntimeError(cause)

    def _compile_candidates(self, launches: list[KernelLaunch]) -> dict[str, list[TileConfig]]:
        """Compile each Triton kernel call in `launches` with each of its candidate tile sizes.

        Returns a dict from each call's `tuning_key` to the tile sizes that compiled successfully.
        """
        # The first candidate is the default, and must compile. The others have a time limit.
        self._compile_or_raise([launch.to_job(launch.candidates()[0]) for launch in launches])
        deadline = time.time() + EXTRA_COMPILE_SECONDS
        usable = {launch.tuning_key: launch.candidates()[:1] for launch in launches}
        others = [(launch, tiles) for launch in launches for tiles in launch.candidates()[1:]]
        causes = self._compile([launch.to_job(tiles, deadline) for launch, tiles in others])
        for (launch, tiles), cause in zip(others, causes, strict=True):
            if cause is None:
                usable[launch.tuning_key].append(tiles)
        return usable

    def _fastest(self, recorded: KernelLaunch, compiled: list[TileConfig]) -> TileConfig:
        """Time the Triton kernel call `recorded` with several tile sizes, and return the fastest.

        `compiled` lists the tile sizes that are already compiled, which are tried first.
        """
        from triton.runtime.errors import OutOfResources

        # Operands are allocated only now, so tuning needs memory for one launch at a time.
        launch, times = recorded.with_zero_operands(self.device), dict[TileConfig, float]()
        uncompiled = [tiles for tiles in launch.candidates() if tiles not in compiled]
        for tiles in compiled + uncompiled:
            # An uncompiled candidate is tried only if none of the compiled ones fits the GPU.
            if times and tiles in uncompiled:
                break
            for programs in PROGRAM_COUNTS if launch.is_reduction else [tiles.programs]:
                with suppress(OutOfResources):
                    tried = tiles._replace(programs=programs)
                    times[tried] = time_launch(launch, tried)
            self.progress()
        if not times:
            raise RuntimeError(
                f"no tile size of {launch.kernel.__name__} fits this GPU's resources"
            )
        return min(times, key=times.__getitem__)
