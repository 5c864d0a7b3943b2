"""Running figures of training: summed on the device, and pooled over the ranks only when shown."""

import time

import torch
from torch import Tensor

from exchange.base import Measurement
from runfolder.log import LINE_SECONDS
from runfolder.measurements import FILE, add_rows, write_rows
from runtime.profiling import HIGH_DATA_WAIT, data_wait_advice
from training.job import Job
from utils.durations import format_duration

BAR_SECONDS, ADVICE_SECONDS = 0.5, 10


class Meter:
    def __init__(self, job: Job) -> None:
        self.job, self.run = job, job.run
        self._sums = torch.zeros(4, dtype=torch.float64, device=self.run.machine.device)
        self._pooled_at = self._line_at = time.perf_counter()
        self._waited, self._line_step = self.run.loader.waited, self.run.progress.step

    def add(self, passes: list[Tensor]) -> None:
        for figures in passes:
            self._sums += torch.where(figures.isfinite().all(), figures, 0)

    def _line_due(self) -> bool:
        step, every = self.run.progress.step, self.run.options.report_freq
        counted = step // every > self._line_step // every or self._line_step == 0 < step
        return counted or time.perf_counter() - self._line_at > LINE_SECONDS

    def report_due(self) -> bool:
        now, log = time.perf_counter(), self.job.log
        bar = log.has_bar and now - self._pooled_at > BAR_SECONDS
        line = log.speaks and self._line_due()
        return bar or line or bool(self.job.ledger.pending)

    def pool(self) -> None:
        """A collective: move every rank's sums into the run's progress."""
        run, now = self.run, time.perf_counter()
        times = [now - self._pooled_at, run.loader.waited - self._waited]
        own = [*self._sums.tolist(), *times, len(self.job.ledger.pending)]
        total = run.world.sum(torch.tensor(own, dtype=torch.float64)).tolist()
        loss, top1, top5, images, seconds, waited, damaged = total
        tally = run.progress.tally
        tally.loss += loss
        tally.top1 += top1
        tally.top5 += top5
        tally.images += images
        tally.seconds += seconds / run.world.size
        tally.waited += waited / run.world.size
        run.progress.device_seconds += seconds
        self._sums.zero_()
        self._pooled_at, self._waited = now, run.loader.waited
        if rows := run.exchange.take_measurements():
            self._record(rows)
        if damaged:
            self.job.ledger.share(run.world)

    def _record(self, rows: list[Measurement]) -> None:
        run = self.run
        add_rows(run.progress.tally.exchange, rows)
        write_rows(self.job.folder.path, rows, run.progress)
        if not (run.options.plain_all_reduce or run.exchange.scaler.is_enabled()):
            for row in (row for row in rows if row["nonfinite"]):
                self.job.log.warn_once(
                    f"Rank {row['rank']} met values that are not finite: they count as zeros, "
                    f"first at step {row['step']:,}. The field nonfinite in {FILE} has all cases."
                )

    def show(self) -> None:
        run, log = self.run, self.job.log
        progress, sampler, tally = run.progress, run.sampler, run.progress.tally
        speed = progress.cursor / tally.seconds
        left = (run.options.epochs - progress.epoch) * sampler.images - progress.cursor
        if run.options.max_steps:
            left = min(left, (run.options.max_steps - progress.step) * sampler.global_batch)
        loss = f"loss {tally.mean(tally.loss):.3f}, top-1 {100 * tally.mean(tally.top1):.1f}%"
        top5, rate = f"top-5 {100 * tally.mean(tally.top5):.1f}%", f"{speed:,.0f} images/s"
        wait = f"data wait {tally.waited / tally.seconds:.0%}"
        eta = f"ETA {format_duration(left / speed)}"
        title = f"epoch {progress.epoch + 1}/{run.options.epochs}"
        log.bar(title, progress.cursor, sampler.images, ", ".join([eta, loss, rate, top5, wait]))
        # Early on, the start of the workers outweighs the rest.
        if tally.seconds > ADVICE_SECONDS and tally.waited > HIGH_DATA_WAIT * tally.seconds:
            log.warn_once(
                data_wait_advice(tally.waited / tally.seconds, run.machine.loader_workers)
            )
        if self._line_due():
            step = f"step {-(-progress.cursor // sampler.global_batch)}/{sampler.steps_per_epoch}"
            figures = ", ".join([loss, top5, rate, wait, eta])
            log.say(f"{title} {step}: rate {progress.rate:.4g}, {figures}", show=not log.has_bar)
            self._line_at, self._line_step = time.perf_counter(), progress.step
