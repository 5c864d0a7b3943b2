"""Compiles each kernel's candidate tile configurations, and times them to choose the fastest."""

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
    """Return a GPU's compute capability as Triton writes it, such as 90."""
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
    """Map each `tuning_key` to the first kernel launch that has it.

    Launches with the same key differ only in feature-map size, so only one of them is tuned.
    """
    return {launch.tuning_key: launch for launch in reversed(launches)}


def distinct_variants(launches: list[KernelLaunch]) -> list[KernelLaunch]:
    """Return one kernel launch for each distinct pair of `tuning_key` and size arguments.

    Triton may specialise a kernel on its size arguments, so each pair needs compiling.
    """
    return list({(launch.tuning_key, launch.sizes): launch for launch in launches}.values())


class TileTuner:
    """Finds the fastest tile configuration for kernel launches, by timing them on one GPU."""

    def __init__(self, device: torch.device, processes: int, progress: Callable[[], None]) -> None:
        self.device, self.processes, self.progress = device, processes, progress

    def tune(self, launches: list[KernelLaunch], share: int, shares: int) -> dict[str, TileConfig]:
        """Return the fastest tile sizes for this rank's part of the launches, by `tuning_key`.

        Launches with the same key differ only in feature-map size, and are tuned once. The keys are
        divided into `shares` parts, and this rank takes part number `share`. The chosen
        configurations are also compiled into Triton's cache.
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
        """Compile each kernel launch with each of its candidate tile sizes, within a time limit.

        Returns the candidates that compiled, by the launch's `tuning_key`. Raises a RuntimeError if
        a launch's default candidate does not compile.
        """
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
        """Time a kernel launch with each tile configuration in `compiled`, and return the fastest.

        The launch runs on newly allocated zeros, so tuning needs memory for only one launch's
        tensors at a time.
        """
        from triton.runtime.errors import OutOfResources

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
