"""The parts of a run on one rank, and the state that a checkpoint holds."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from config.options import Options
from exchange.flat import FlatNetwork, Group
from exchange.world import World
from loaders.augment import Augmenter
from loaders.batches import BatchMaker
from loaders.loader import Loader
from loaders.sampler import LEAST_PER_PASS, Sampler
from loaders.source import Dataset
from models.build import build_network
from models.cost import measure_cost
from models.storage import FORMAT_VERSION
from runfolder.progress import Progress
from runtime.checks import check_shared_memory
from runtime.exits import SharedError
from runtime.machine import Machine
from runtime.precision import choose_precision
from training.classification import Passes
from training.ema import MovingAverage
from training.exchanging import make_exchange
from training.start.settle import Experiment
from utils.errors import UsageError


def make_sampler(options: Options, images: int, worker: int | None, workers: int) -> Sampler:
    batch = options.global_batch_size
    assert batch
    if batch > images:
        raise UsageError(
            f"The global batch of {batch:,} is larger than the {images:,} training images. "
            "Lower --global-batch-size (or --batch-size, where the batch is set per worker)."
        )
    if batch < LEAST_PER_PASS * workers:
        raise UsageError(
            f"The global batch of {batch} leaves fewer than {LEAST_PER_PASS} images for each of "
            f"{workers} workers. Use fewer workers, or raise --global-batch-size."
        )
    return Sampler(
        images=images,
        global_batch=batch,
        most_per_pass=options.batch_size,
        workers=workers,
        worker=worker,
        seed=options.seed,
    )


def parameter_group(options: Options, heads: list[str], name: str, parameter: Tensor) -> Group:
    """As few groups as the options need: usually one."""
    head = options.freeze_epochs > 0 and name.rpartition(".")[0] in heads
    return Group(decayed=options.decay_norms or parameter.ndim > 1, head=head)


class Run:
    """Building one uses no collectives and changes no file."""

    def __init__(
        self, experiment: Experiment, dataset: Dataset, world: World, machine: Machine
    ) -> None:
        self.experiment, self.dataset, self.world, self.machine = (
            experiment,
            dataset,
            world,
            machine,
        )
        stored = experiment.saved and experiment.saved["options"]["precision"]
        precision = choose_precision(experiment.options.precision, stored or None, machine.device)
        options = self.options = replace(experiment.options, precision=precision)

        torch.manual_seed(options.seed)
        self.network = build_network(experiment.spec)
        self.cost = measure_cost(self.network)
        self.network.load_state_dict(experiment.initial, strict=False)
        self.network.placed(machine.device)
        flat = FlatNetwork(
            self.network, partial(parameter_group, options, self.network.head_names())
        )
        self.exchange = make_exchange(options, world, flat, lambda: self.loader.waited)
        self.average = MovingAverage(flat, self.exchange.weights, options.ema)
        worker, workers = self.exchange.worker, self.exchange.workers
        self.sampler = make_sampler(options, len(dataset.train), worker, workers)

        settings, augmentation = experiment.preprocessing, experiment.augmentation
        _, sizes = self.sampler.pass_sizes()
        largest = max(*sizes, min(options.val_batch_size, len(dataset.val)))
        check_shared_memory(machine, world.local_size, largest, settings.image_size)
        maker = BatchMaker(dataset.splits, settings, augmentation)
        self.loader = Loader(maker, machine.loader_workers, machine.device)
        self.augmenter = Augmenter(settings, machine.device, augmentation)
        self.passes = Passes(self.network, self.exchange, self.augmenter, options, sizes)
        self.progress = Progress()
        self._furthest = 0  # The leading worker's step at a resume; none validates before it.

    @property
    def epoch_over(self) -> bool:
        return not self.sampler.samples_at(self.progress.cursor)

    @property
    def trial_over(self) -> bool:
        limit = self.options.max_steps
        return limit is not None and self.progress.step >= max(limit, self._furthest)

    @property
    def out_of_steps(self) -> bool:
        """This worker has taken its last step before a validation."""
        step, every = self.progress.step, self.options.eval_steps
        asked = every is not None and step % every == 0 and step >= self._furthest
        return self.epoch_over or (
            (asked or self.trial_over) and step != self.progress.validated_step
        )

    @property
    def validation_due(self) -> bool:
        return self.out_of_steps and not self.exchange.lead

    @property
    def finished(self) -> bool:
        all_epochs = self.progress.epoch >= self.options.epochs
        return all_epochs or (self.trial_over and not self.out_of_steps)

    def take_state_from_rank_0(self) -> None:
        """Horovod's broadcast_optimizer_state is not used: it moves the weights of new ranks."""
        saved, weights = self.experiment.saved, self.exchange.flat.weights
        if saved is None:
            weights.copy_(self.world.broadcast(weights.cpu()))
            self.average.restart()
            self.exchange.start({})
            return
        # With --ema, `state_dict` holds the average, and training goes on from other weights.
        self.network.load_state_dict(self.network.state_dict() | saved["state_dict"])
        rows = saved.get("average_statistics", ())
        self.average.restart(rows[self.world.rank] if len(rows) == self.world.size else None)
        self.network.load_state_dict(saved.get("training_state_dict", {}), strict=False)
        self.exchange.optimizer.load_state_dict(saved["optimizer"])
        self.exchange.start(saved["exchange"])
        self.progress = self._moved(Progress.from_dict(saved["progress"]), self.exchange.lead)
        self._furthest = max(self.world.gather(self.progress.step))

    def _moved(self, progress: Progress, steps: int) -> Progress:
        """A checkpoint's progress is the slowest worker's."""
        cursor = self.sampler.moved(progress.cursor, steps) if steps else progress.cursor
        return replace(progress, cursor=cursor, step=progress.step + steps)

    def snapshot(self) -> dict[str, Any] | None:
        """A collective. Rank 0 gets a checkpoint's content, copied to the host."""
        state = self.exchange.state_dict()
        with self.exchange.consensus() as per_worker:
            if not self.world.broadcast(self._is_finite()):
                raise SharedError(
                    f"The weights are no longer finite at step {self.progress.step:,}, so they "
                    "were not saved. Start a run with a lower rate or a --grad-clip."
                )
            own = self._weights() if self.world.leads and self.average.decay else None
            with self.average.applied(self.world) as rows:
                if not self.world.leads:
                    return None
                average = {"training_state_dict": own, "average_statistics": rows} if own else {}
                return self._content(state | per_worker) | average

    def _is_finite(self) -> bool:
        flat = self.exchange.flat
        moments = (v for own in self.exchange.optimizer.inner.state.values() for v in own.values())
        vectors = (flat.weights, flat.statistics, *moments)
        return all(bool(vector.isfinite().all()) for vector in vectors if vector is not None)

    def _weights(self) -> dict[str, Tensor]:
        return {
            key: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, value in self.network.state_dict().items()
        }

    def _content(self, exchange: dict[str, Any]) -> dict[str, Any]:
        experiment = self.experiment
        return {
            "epoch": self.progress.epoch,
            "state_dict": self._weights(),
            "best_acc_top1": self.progress.best_top1 or 0.0,
            "optimizer": self.exchange.optimizer.state_dict(),
            "format_version": FORMAT_VERSION,
            "network": experiment.spec.to_dict(),
            "cost": asdict(self.cost),
            "classes": list(self.dataset.classes),
            "preprocessing": asdict(experiment.preprocessing),
            "options": asdict(self.options),
            "first_start": experiment.first_start,
            "data": {
                "fingerprint": self.dataset.fingerprint,
                "summary": self.dataset.summary,
                "counts": {"classes": len(self.dataset.classes)}
                | {split: len(source) for split, source in self.dataset.splits.items()},
            },
            "images_per_pass": self.sampler.pass_sizes()[1],
            "progress": asdict(self._moved(self.progress, -self.exchange.lead)),
            "exchange": exchange,
        }
