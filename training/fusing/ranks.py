"""Runs the trial on all ranks together, or takes its result from the cache."""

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
from hvdarts.training.fusing.trial import Work, wait_for_gpu
from hvdarts.utils.errors import UsageError, first_line
from hvdarts.utils.machine import usable_cores

MAX_COMPILERS = 16  # For each rank. They take host memory from the job's allowance.
TrialRunner = ChildProcessRunner | InProcessRunner


class TrialFailed(Exception):
    """Raised on all ranks, with the same cause."""


@dataclass(frozen=True)
class TrialOutcome:
    seconds: tuple[float, float] | None  # Of a fused pass and of torch's, on the slowest rank.
    cached: bool
    warnings: tuple[str, ...] = ()  # Only rank 0 has any.

    @property
    def fused_wins(self) -> bool:
        return self.seconds is None or self.seconds[0] < self.seconds[1]


class DistributedTrial:
    """Every method is a collective. Ranks with the same GPU and software share the tuning."""

    def __init__(
        self,
        workload: Work,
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
        """Make this process ready to launch the kernels, or raise `TrialFailed`.

        With `insist`, a GPU that admits no second process gets its trial in this one.
        """
        record = self._load(cache, timed) if cache else None
        cached = record is not None
        self._call_on_all_ranks(lambda: self._set_up_triton(record))
        if record is None:
            Log(self.world.leads).say("Trying the fused kernels, which can take a few minutes.")
            with self._runner(forced) as runner:
                record = self._run_steps(runner, timed)
        TUNED_TILES.update(record.tiles)
        times = [pair for pair in self.world.gather(record.seconds) if pair and timed]
        slowest = (max(t[0] for t in times), max(t[1] for t in times)) if times else None
        outcome = TrialOutcome(slowest, cached)
        # A loss is not kept, since a GPU that was busy at that moment may have caused it.
        if cache and not cached and outcome.fused_wins:
            return replace(outcome, warnings=self._save(cache, record))
        return outcome

    def _set_up(self, gpu: str) -> str:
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
        """Return this rank's recorded success, if every rank has one that serves."""
        records = {key: cache.load(key) for key in set(self.keys)} if self.world.leads else {}
        complete = all(entry and (entry.seconds or not timed) for entry in records.values())
        return self.world.broadcast(records if complete else {}).get(self.key)

    def _save(self, cache: KernelCache, record: TrialRecord) -> tuple[str, ...]:
        """Have rank 0 save one result for each kind of machine. Return its warnings."""
        local_record = None
        if self.world.rank == self.peers[0]:
            with suppress(OSError):  # With nothing saved, the next start runs another trial.
                local_record = replace(record, files=self.triton.files())
        collected = self.world.collect(local_record)
        if not self.world.leads:
            return ()
        results = zip(self.keys, collected, strict=True)
        warnings = {cache.save(key, entry) for key, entry in results if entry}
        return tuple(warning for warning in warnings if warning)

    @contextmanager
    def _runner(self, forced: bool) -> Iterator[TrialRunner]:
        _release_memory()
        with closing(ChildProcessRunner(self.workload, self.device, self.timeout)) as child:
            self._call_on_all_ranks(child.launch)
            refusal = next(filter(None, self._run_on_all_ranks(child, "open_device")), None)
            if refusal is None:
                yield child
                return
        if not forced:
            raise TrialFailed(
                f"their trial cannot open the GPU in a second process ({refusal}). If the GPU is "
                "in exclusive mode, --kernels fused tries them in the training process"
            )
        try:
            with closing(InProcessRunner(self.workload, self.device, self.progress)) as runner:
                yield runner
        finally:
            _release_memory()

    def _run_steps(self, runner: TrialRunner, timed: bool) -> TrialRecord:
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
        return TrialRecord(
            tiles, {}, tuple(self._run_on_all_ranks(runner, "time")[world.rank]) if timed else None
        )

    def _run_on_all_ranks(self, runner: TrialRunner, step: str, *arguments: Any) -> list[Any]:
        """Run a step of the trial, and return every rank's result. One failure ends it for all."""
        runner.start(step, *arguments)
        return self._wait(runner.poll)

    def _call_on_all_ranks(self, action: Callable[[], Any]) -> list[Any]:
        """Call a function in this process, and return every rank's result."""
        try:
            reply = TrialReply(action())
        except Exception as error:
            reply = TrialReply(failure=root_cause(error))
        return self._wait(lambda: reply)

    def _wait(self, poll: Callable[[], TrialReply | None]) -> list[Any]:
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
    gc.collect()
    try:
        wait_for_gpu()
        torch.cuda.empty_cache()
    except RuntimeError as error:  # After such a fault, CUDA refuses all work in this process.
        raise UsageError(
            f"The GPU failed in a trial of the fused kernels ({first_line(error)}). Pass "
            "--kernels torch."
        ) from None
