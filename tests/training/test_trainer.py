"""Tests that the Trainer runs any Task, using a toy task with two optimizers and two samplers."""

import shutil
import signal

import pytest
import torch

from hvdarts.config.request import read_request
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import LrSetting, OptimizerSettings
from hvdarts.exchange.sync import AllReduce
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import Score
from hvdarts.loaders.batches.sampler import EpochSampler
from hvdarts.runfolder.checkpoint import TrainingState
from hvdarts.runtime.stopping import SIGNALS
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training.start.prepare import prepare_launch
from hvdarts.training.start.task_setup import TaskSetup
from hvdarts.training.task import StepResult, Task
from hvdarts.training.trainer import Trainer
from tests.support import assert_same_run, checkpoint, status

XS = torch.linspace(-1, 1, 10)


class LineFitTask(Task):
    """A toy task that fits the line 3x + 2, and raises SIGUSR1 at step `stop_at`.

    SGD learns the slope from one stream of batches, and Adam the offset from a second, shorter one.
    """

    def __init__(self, stop_at):
        self.slope, self.offset = torch.nn.ParameterList([torch.zeros(1)]), torch.zeros(1)
        optimizer = AllReduce(World(), FlatNetwork(self.slope), OptimizerSettings(momentum=0.5))
        super().__init__(optimizer, EpochSampler(images=10, global_batch=2, max_micro_batch=2))
        self.adam = torch.optim.Adam([self.offset.requires_grad_()], 0.2, (0.5, 0.9))
        self.offset_sampler = EpochSampler(images=6, global_batch=2, max_micro_batch=2)
        self.offset_cursor = 0
        self.stop_at = stop_at

    def loss(self, indices):
        return (self.slope[0] * XS[indices] + self.offset - 3 * XS[indices] - 2).square().mean()

    def train(self, epoch, cursor, contexts):
        for context in contexts:
            offset_step = next(self.offset_sampler.steps(*divmod(self.offset_cursor, 6)))
            self.offset_cursor += offset_step.global_size
            (self.offset.grad,) = torch.autograd.grad(
                self.loss(offset_step.micro_batches[0]), self.offset
            )
            self.adam.step()
            self.optimizer.begin_step()
            loss = self.loss(context.step.micro_batches[0])
            self.optimizer.backward(loss)
            if context.number == self.stop_at:
                signal.raise_signal(signal.SIGUSR1)
            outcome = self.optimizer.step(LrSetting(0.05), *context.count_step())
            yield StepResult(outcome, 0.05, [torch.tensor([loss.item(), 0, 0, 1])])

    def evaluate(self, ledger, after_round):
        loss = self.loss(slice(None)).item()
        return Score(top1=-loss, top5=0, loss=loss, images=10, damaged=0)

    def state_dict(self):
        weights = {"slope": self.slope[0].detach().clone(), "offset": self.offset.detach().clone()}
        moments = {key: value.clone() for key, value in self.adam.state[self.offset].items()}
        extra_state = {"adam": moments, "place": self.offset_cursor}
        return TrainingState(weights, self.optimizer.optimizer_state_dict(), task=extra_state)

    def load_state_dict(self, saved):
        if saved:
            self.slope[0].data.copy_(saved.state_dict["slope"])
            self.offset.data.copy_(saved.state_dict["offset"])
            self.optimizer.start({}, saved.optimizer)
            self.adam.state[self.offset], self.offset_cursor = (
                saved.task["adam"],
                saved.task["place"],
            )


def launch(photos, folder, stop_at=None, **overrides):
    """Run the toy task through the Trainer in this process, as train.py runs a classifier."""
    flags = {"data": str(photos), "save": folder, "epochs": 12, "layers": 1, "cuda": False}
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    with Watchdog(60, 60) as watchdog:
        start, _, folder, _ = prepare_launch(
            read_request(flags | overrides), TaskSetup(), World(), watchdog
        )
        with Trainer(LineFitTask(stop_at), start, folder, World(), watchdog) as trainer:
            for epoch in trainer.epochs():
                trainer.train(epoch)
                trainer.validate()
                trainer.save()
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_custom_task_stops_saves_and_resumes_exactly(photos):
    launch(photos, "unbroken")
    for step in (7, 10, 23):
        launch(photos, "run", stop_at=step)
        assert (status("run")["state"], status("run")["step"]) == ("stopped", step)
    launch(photos, "run")
    assert_same_run("run", "unbroken")
    line = checkpoint("run")["state_dict"]
    assert (line["slope"].item(), line["offset"].item()) == pytest.approx((3, 2), abs=0.3)


@pytest.mark.parametrize("max_steps", [3, 7])  # An epoch has 5 steps.
def test_a_high_score_at_max_steps_does_not_become_the_best(photos, monkeypatch, max_steps):
    def evaluate(task, *_):
        step = task.offset_cursor // 2
        return Score(top1=90 if step == max_steps else 50, top5=90, loss=1, images=10, damaged=0)

    monkeypatch.setattr(LineFitTask, "evaluate", evaluate)
    launch(photos, "unbroken", epochs=2)
    launch(photos, "run", epochs=2, max_steps=max_steps)
    launch(photos, "run", epochs=2)
    assert_same_run("run", "unbroken")
    assert status("run")["best_top1"] == 50
    shutil.copy("run/checkpoint.pth.tar", "run/model_best.pth.tar")
    with pytest.raises(AssertionError, match="another step is the best"):
        assert_same_run("run", "unbroken")
