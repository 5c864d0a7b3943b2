"""Tunes, checks and times the fused kernels on all ranks together, or loads a cached result."""

import gc
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from hvdarts.exchange.world import World
from hvdarts.models.kernels.compiling import root_cause
from hvdarts.models.kernels.tiles import INTERPRETED, TUNED_TILES, TileConfig
from hvdarts.runfolder.log import Log
from hvdarts.runtime.machine import ranks_sharing_cores
from hvdarts.training.fusing.cache import KernelCache, TrialRecord, trial_key
from hvdarts.training.fusing.child import ChildProcessRunner, InProcessRunner, TrialReply
from hvdarts.training.fusing.local_triton import LocalTriton
from hvdarts.training.fusing.trial import KernelWorkload, wait_for_gpu
from hvdarts.utils.errors import UsageError, first_line
from hvdarts.utils.machine import usable_cores

MAX_COMPILERS = 16  # Compiler processes per rank. They count against the job's host memory.
TrialRunner = ChildProcessRunner | InProcessRunner


class TrialFailed(Exception):
    """Raised on all ranks if tuning, checking or timing the fused kernels fails on any rank."""


@dataclass(frozen=True)
class TrialOutcome:
    """The result of timing the fused Triton kernels against torch's layers."""

    seconds: tuple[float, float] | None  # Of one pass on the slowest rank: (fused, torch).
    cached: bool
    warnings: tuple[str, ...] = ()  # Only rank 0 has any.

    @property
    def fused_wins(self) -> bool:
        """Whether the fused kernels were faster than torch's layers. True if neither was timed."""
        return self.seconds is None or self.seconds[0] < self.seconds[1]


class DistributedTrial:
    """Tunes, checks and times the fused kernels on all ranks, which must call each method together.

    Ranks with the same GPU model and software, called peers, divide the tuning among themselves.
    """

    def __init__(
        self,
        workload: KernelWorkload,
        world: World,
        device: torch.device,
        gpu: str,
        timeout: float,
        progress: Callable[[], None],
    ) -> None:
        self.workload, self.world, self.device = workload, world, device
        self.timeout, self.progress = timeout, progress
        self.keys: list[str] = self._call_on_all_ranks(lambda: self._set_up(gpu))
        self.key = self.keys[world.rank]
        self.peers = [rank for rank, key in enumerate(self.keys) if key == self.key]

    def run(self, cache: KernelCache | None, timed: bool, forced: bool) -> TrialOutcome:
        """Tune the fused kernels and check their results, or load tuned kernels from `cache`.

        With `timed`, also time them against torch's layers, and return both times. `forced` means
        that the user passed --kernels fused. Raises `TrialFailed` if any rank fails.
        """
        record = self._load(cache, timed) if cache else None
        cached = record is not None
        self._call_on_all_ranks(lambda: self._set_up_triton(record))
        if record is None:
            Log(self.world.is_main).info("Trying the fused kernels, which can take a few minutes.")
            with self._runner(forced) as runner:
                record = self._run_steps(runner, timed)
        TUNED_TILES.update(record.tiles)
        times = [pair for pair in self.world.gather(record.seconds) if pair and timed]
        slowest = (max(t[0] for t in times), max(t[1] for t in times)) if times else None
        outcome = TrialOutcome(slowest, cached)
        # A slower result is not cached, since the GPU may only have been busy at that moment.
        if cache and not cached and outcome.fused_wins:
            return replace(outcome, warnings=self._save(cache, record))
        return outcome

    def _set_up(self, gpu: str) -> str:
        """Point Triton at a new temporary cache folder, and return a cache key for tuned kernels.

        The key is a hash of this rank's GPU model and software, the network and the training
        settings.
        """
        if not importlib.util.find_spec("triton"):
            raise UsageError("Triton is not installed; it comes with torch's CUDA builds")
        self.triton = LocalTriton()
        return trial_key(self.workload, gpu)

    def _set_up_triton(self, record: TrialRecord | None) -> None:
        if record:
            self.triton.add(record.files)
        if not INTERPRETED:
            self.triton.link_to_driver()

    def _load(self, cache: KernelCache, timed: bool) -> TrialRecord | None:
        """Return this rank's tuned kernels from `cache`, or None unless every rank has an entry.

        If `timed` is true, an entry without timings counts as missing.
        """
        records = {key: cache.load(key) for key in set(self.keys)} if self.world.is_main else {}
        complete = all(entry and (entry.seconds or not timed) for entry in records.values())
        return self.world.broadcast(records if complete else {}).get(self.key)

    def _save(self, cache: KernelCache, record: TrialRecord) -> tuple[str, ...]:
        """Send the tuned kernels to rank 0, which writes them to `cache`.

        One entry is written for each combination of GPU model and software. Rank 0 returns warnings
        about failed writes, and the other ranks return an empty tuple.
        """
        local_record = None
        if self.world.rank == self.peers[0]:
            with suppress(OSError):  # With nothing saved, the next launch runs another trial.
                local_record = replace(record, files=self.triton.files())
        collected = self.world.collect(local_record)
        if not self.world.is_main:
            return ()
        results = zip(self.keys, collected, strict=True)
        warnings = {cache.save(key, entry) for key, entry in results if entry}
        return tuple(warning for warning in warnings if warning)

    @contextmanager
    def _runner(self, forced: bool) -> Iterator[TrialRunner]:
        """Yield an object that tunes, checks and times the fused kernels in a child process.

        If the child cannot open the GPU, this raises `TrialFailed`. With `forced`, it falls back to
        the current process instead.
        """
        _release_memory()
        with closing(ChildProcessRunner(self.workload, self.device, self.timeout)) as child:
            self._call_on_all_ranks(child.launch)
            refusal = next(filter(None, self._run_on_all_ranks(child, "open_device")), None)
            if refusal is None:
                yield child
                return
        if not forced:
            raise TrialFailed(
                f"the trial cannot open the GPU in a second process ({refusal}). If the GPU is "
                "in exclusive mode, --kernels fused runs the trial in the training process"
            )
        try:
            with closing(InProcessRunner(self.workload, self.device, self.progress)) as runner:
                yield runner
        finally:
            _release_memory()

    def _run_steps(self, runner: TrialRunner, timed: bool) -> TrialRecord:
        """Tune the fused kernels, check them against torch's layers and, if `timed`, time both.

        Returns the chosen tile sizes and any timings. Ranks with the same GPU model and software
        divide the tuning among themselves, and share the compiled files.
        """
        world, peers = self.world, self.peers
        processes = min(max(usable_cores() // ranks_sharing_cores(world), 1), MAX_COMPILERS)
        shares = self._run_on_all_ranks(
            runner, "tune", peers.index(world.rank), len(peers), processes
        )
        tiles = {key: TileConfig(*values) for peer in peers for key, values in shares[peer].items()}
        files = self._call_on_all_ranks(self.triton.files)
        peer_files = {name: content for peer in peers for name, content in files[peer].items()}
        self._call_on_all_ranks(lambda: self.triton.add(peer_files))
        self._run_on_all_ranks(runner, "check", tiles)
        seconds = tuple(self._run_on_all_ranks(runner, "time")[world.rank]) if timed else None
        return TrialRecord(tiles, {}, seconds)

    def _run_on_all_ranks(self, runner: TrialRunner, step: str, *arguments: Any) -> list[Any]:
        """Have every rank's `runner` tune, check or time the fused kernels, and wait for them all.

        `step` names the `KernelTrial` method to call. Returns one result per rank.
        """
        runner.start(step, *arguments)
        return self._wait(runner.poll)

    def _call_on_all_ranks(self, action: Callable[[], Any]) -> list[Any]:
        """Call `action` on every rank, and return the list of all ranks' results.

        If it raises an exception on any rank, all ranks raise `TrialFailed`.
        """
        try:
            reply = TrialReply(action())
        except Exception as error:
            reply = TrialReply(failure=root_cause(error))
        return self._wait(lambda: reply)

    def _wait(self, poll: Callable[[], TrialReply | None]) -> list[Any]:
        """Call `poll` repeatedly until it has returned a reply on every rank.

        Returns the replies' results, one per rank. As soon as any rank's reply is an error, all
        ranks raise `TrialFailed`.
        """
        while True:
            self.progress()
            replies = self.world.gather(poll())
            for rank, reply in enumerate(replies):
                if reply and reply.failure:
                    where = f"on rank {rank}, " if self.world.size > 1 else ""
                    raise TrialFailed(where + reply.failure.rstrip(". "))
            if all(replies):
                return [reply.result for reply in replies if reply]


def _release_memory() -> None:
    """Free this process's cached GPU memory. Raise a UsageError if the GPU has faulted."""
    gc.collect()
    try:
        wait_for_gpu()
        torch.cuda.empty_cache()
    except RuntimeError as error:  # After such a fault, CUDA refuses all work in this process.
        raise UsageError(
            f"The GPU failed in a trial of the fused kernels ({first_line(error)}). Pass "
            "--kernels torch."
        ) from None
