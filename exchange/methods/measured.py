"""The default all-reduce with timing and traffic measurements, as a baseline for other methods."""

from collections.abc import Callable

from hvdarts.exchange.base import Measurement, Outcome, Place, Votes
from hvdarts.exchange.methods.base import Parts
from hvdarts.exchange.optimizer import Rates
from hvdarts.exchange.sync import AllReduce


class MeasuredAllReduce(AllReduce):
    """The default gradient all-reduce, which also records each step's timings and bytes."""

    def __init__(self, parts: Parts, predivide: float) -> None:
        half, self.gauge = parts.options.codec == "fp16", parts.gauge
        super().__init__(*parts[:4], fp16=half, predivide=predivide)
        self._bytes = len(self.weights) * (2 if half else 4)

    def begin_step(self) -> None:
        self.gauge.begin()
        super().begin_step()

    def _average(self) -> None:
        with self.gauge.timing("comm_s", "exchange_s"):
            super()._average()
        self.gauge.note(sent_fraction=1.0)
        self.gauge.add(bytes_sent=self._bytes, bytes_received=self._bytes)

    def step(self, lr_setting: Rates, control: Votes, position: Place = Place()) -> Outcome:
        self.gauge.straggle()
        result = super().step(lr_setting, control, position)
        self.gauge.add(nonfinite=not result.applied)
        self.gauge.end(position)
        return result

    def discount(self, data_wait: Callable[[], float]) -> None:
        self.gauge.data_wait = data_wait

    def take_measurements(self) -> list[Measurement]:
        return self.gauge.take()
