"""Accumulates training loss, accuracy and speed, and shows them as a progress bar or log lines."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from hvdarts.config.options import ResolvedOptions
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.log import LINE_SECONDS
from hvdarts.runfolder.measurements import add_rows, write_rows
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runtime.profiling import HIGH_DATA_WAIT, data_wait_advice
from hvdarts.training.task import Task
from hvdarts.utils.durations import format_duration

BAR_SECONDS, ADVICE_SECONDS = 0.5, 10


class TrainingMeter:
    """Accumulates training loss, accuracy and speed, and prints them as progress.

    Each rank sums its metrics on its device. The sums are all-reduced only when they are about to
    be shown or saved, so that most steps need no extra communication.
    """

    def __init__(
        self,
        task: Task,
        progress: RunProgress,
        ledger: DamagedImageTracker,
        folder: RunFolder,
        options: ResolvedOptions,
    ) -> None:
        self.optimizer = task.optimizer
        self.sampler = task.sampler
        self.data_wait = task.data_wait_seconds
        self.progress, self.ledger, self.options = progress, ledger, options
        self.log, self.folder = folder.log, folder
        self.optimizer.exclude_data_wait(self.data_wait)
        self._sums = torch.zeros(4, dtype=torch.float64, device=self.optimizer.weights.device)
        self._reduced_at = self._line_at = time.perf_counter()
        self._waited, self._line_step = self.data_wait(), progress.step
        self._norms: list[float] = []  # This rank's gradient norms since the last all-reduce.
        # Sums over all ranks since the last row of steps.jsonl: loss, images, norms, norm count.
        self._sums_since_line = np.zeros(4)

    def add(self, step_metrics: list[Tensor]) -> None:
        """Add one step's loss, top-1 and top-5 hits and image count to this rank's running sums.

        `step_metrics` has one tensor per micro-batch. A tensor with NaN or infinity is skipped.
        """
        if step_metrics and math.isfinite(self.optimizer.gradient_norm):
            self._norms.append(self.optimizer.gradient_norm)
        for metrics in step_metrics:
            self._sums += torch.where(metrics.isfinite().all(), metrics, 0)

    def _line_due(self) -> bool:
        """Return whether to log a line of progress now.

        A line is due after the first step, every --report-freq steps, and 30 s after the last line.
        """
        step, every = self.progress.step, self.options.report_freq
        due_by_steps = step // every > self._line_step // every or self._line_step == 0 < step
        return due_by_steps or time.perf_counter() - self._line_at > LINE_SECONDS

    def report_due(self) -> bool:
        """Return True if a progress update is due, or if unreadable images await reporting."""
        bar_due = self.log.has_bar and time.perf_counter() - self._reduced_at > BAR_SECONDS
        return bar_due or (self.log.is_main and self._line_due()) or bool(self.ledger.pending)

    def all_reduce(self) -> None:
        """Sum each rank's recent loss, accuracy and timings, and add them to the epoch's totals.

        Each rank's own sums are then reset. This also logs the communication times and traffic, and
        warns about newly found unreadable images. All ranks must call it.
        """
        world, tally, now = self.optimizer.world, self.progress.tally, time.perf_counter()
        times = [now - self._reduced_at, self.data_wait() - self._waited]
        local = [*self._sums.tolist(), *times, len(self.ledger.pending)]
        local += [sum(self._norms), len(self._norms)]
        total = world.sum(torch.tensor(local, dtype=torch.float64)).tolist()
        loss, top1, top5, images, seconds, waited, damaged, *norms = total
        self._sums_since_line += (loss, images, *norms)
        tally.loss += loss
        tally.top1 += top1
        tally.top5 += top5
        tally.images += images
        tally.seconds += seconds / world.size
        tally.waited += waited / world.size
        self.progress.device_seconds += seconds
        self._sums.zero_()
        self._norms.clear()
        self._reduced_at, self._waited = now, self.data_wait()
        rows = self.optimizer.take_measurements()
        if rows:
            add_rows(tally.exchange, rows)
            size = self.progress.measured_bytes
            self.progress.measured_bytes = write_rows(self.folder.path, rows, size)
            for warning in self.optimizer.measurement_warnings(rows):
                self.log.warn_once(warning)
        if damaged:
            self.ledger.synchronize(world)

    def show(self) -> None:
        """Update the progress bar, and log a progress line if one is due."""
        progress, sampler, options, log = self.progress, self.sampler, self.options, self.log
        tally = progress.tally
        speed = max(progress.cursor, 1) / tally.seconds
        images_left = (options.epochs - progress.epoch) * sampler.images - progress.cursor
        if options.max_steps:
            images_left = min(
                images_left, (options.max_steps - progress.step) * sampler.global_batch
            )
        loss = f"loss {tally.mean(tally.loss):.3f}, top-1 {100 * tally.mean(tally.top1):.1f}%"
        top5, throughput = f"top-5 {100 * tally.mean(tally.top5):.1f}%", f"{speed:,.0f} images/s"
        wait = f"data wait {tally.waited / tally.seconds:.0%}"
        eta = f"ETA {format_duration(images_left / speed)}"
        title = f"epoch {progress.epoch + 1}/{options.epochs}"
        log.bar(
            title, progress.cursor, sampler.images, ", ".join([eta, loss, throughput, top5, wait])
        )
        # In the first seconds, starting the loader workers accounts for most of the wait.
        if tally.seconds > ADVICE_SECONDS and tally.waited > HIGH_DATA_WAIT * tally.seconds:
            log.warn_once(data_wait_advice(tally.waited / tally.seconds))
        if self._line_due():
            step = f"step {-(-progress.cursor // sampler.global_batch)}/{sampler.steps_per_epoch}"
            metrics = ", ".join([loss, top5, throughput, wait, eta])
            log.info(f"{title} {step}: lr {progress.rate:.4g}, {metrics}", show=not log.has_bar)
            self._line_at, self._line_step = time.perf_counter(), progress.step
            self._record_step_metrics()

    def _record_step_metrics(self) -> None:
        """Append to steps.jsonl the mean loss and gradient norm since the last progress line."""
        loss, images, norms, steps = self._sums_since_line.tolist()
        self._sums_since_line[:] = 0
        if images and steps:  # Otherwise every step was skipped.
            means = {"loss": loss / images, "lr": self.progress.rate, "grad_norm": norms / steps}
            self.folder.log_step_metrics(
                {"step": self.progress.step, **means, "time": round(time.time())}
            )
