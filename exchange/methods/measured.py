"""The ordinary gradient all-reduce, with each step's time and network traffic recorded.

It is the baseline against which methods such as local SGD or compression are compared.
"""

from collections.abc import Callable

from hvdarts.exchange.base import ControlFlags, Measurement, UpdateResult, WorkerPosition
from hvdarts.exchange.methods.base import ExchangeParts
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.sync import AllReduce


class MeasuredAllReduce(AllReduce):
    """The default gradient all-reduce, which also records each step's timings and bytes."""

    def __init__(self, parts: ExchangeParts, predivide: float) -> None:
        half, self.profiler = parts.options.codec == "fp16", parts.profiler
        super().__init__(*parts[:4], fp16=half, predivide=predivide)
        self._bytes = len(self.weights) * (2 if half else 4)

    def begin_step(self) -> None:
        self.profiler.begin()
        super().begin_step()

    def _average(self) -> None:
        with self.profiler.timing("comm_s", "exchange_s"):
            super()._average()
        self.profiler.record(sent_fraction=1.0)
        self.profiler.add(bytes_sent=self._bytes, bytes_received=self._bytes)

    def step(
        self,
        lr_setting: LrSetting,
        control: ControlFlags,
        position: WorkerPosition = WorkerPosition(),
    ) -> UpdateResult:
        self.profiler.simulate_straggler()
        result = super().step(lr_setting, control, position)
        self.profiler.add(nonfinite=not result.applied)
        self.profiler.end(position)
        return result

    def exclude_data_wait(self, data_wait: Callable[[], float]) -> None:
        self.profiler.data_wait = data_wait

    def take_measurements(self) -> list[Measurement]:
        return self.profiler.collect_rows()
