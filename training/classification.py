"""The task that train.py runs: supervised training of an image classifier."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdarts.config.options import ResolvedTraining
from hvdarts.exchange.base import Exchange
from hvdarts.inference.evaluation import AfterRound, Evaluator, Score
from hvdarts.inference.loss import NetworkOutputs, SmoothedCrossEntropy, batch_metrics
from hvdarts.models.budget import budget_excesses
from hvdarts.models.networks import Network
from hvdarts.runfolder.checkpoint import Experiment, TrainingState
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runfolder.rotation import BEST
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import autocast
from hvdarts.training.compiling import CompiledNetwork
from hvdarts.training.cuda_graphs import CudaGraphs, ExampleMaker, GraphFunction, GraphInputs
from hvdarts.training.data import TrainingData, dummy_batch
from hvdarts.training.linear_probe import fit_linear_probe, probe_image_count
from hvdarts.training.schedules import Schedule
from hvdarts.training.summary import network_lines
from hvdarts.training.task import StepContext, StepResult, Task
from hvdarts.training.weights import WeightState
from hvdarts.utils.rng import Purpose, derive_seed, uniform


def _with_fused_kernels(network: Any) -> Callable[..., NetworkOutputs]:
    """Return a wrapper that runs the network's forward and backward on the fused Triton kernels."""
    from hvdarts.models.kernels.fused import FusedNetwork  # Imported here: it needs Triton.

    return FusedNetwork(network)


class ClassificationTask(Task):
    """The task of training an image classifier, with gradient accumulation over micro-batches."""

    def __init__(
        self,
        network: Network,
        optimizer: Exchange,
        data: TrainingData,
        loss: SmoothedCrossEntropy,
        schedule: Schedule,
        options: ResolvedTraining,
    ) -> None:
        super().__init__(optimizer, data.sampler)
        self.network, self.data, self.loss, self.schedule = network, data, loss, schedule
        self.sources, self.precision, flat = data.sources, options.precision, optimizer.flat
        self.weights = WeightState(network, optimizer, options.ema)
        compiled_sizes = self.sampler.micro_batch_counts_and_sizes()[1] if options.compile else []
        self.fused = options.kernels == "fused"
        forward = _with_fused_kernels(network) if self.fused else network
        self.compiled = CompiledNetwork(forward, flat, compiled_sizes, self.warnings.append)
        self.graphs, self.validation_graphs = (
            CudaGraphs(optimizer.world, [flat], options.cuda_graphs, self.warnings.append, purpose)
            for purpose in ("", " in validation")
        )
        self.uses_demo_data = not (options.data or options.train_dir)
        operations_file = options.operations
        self.operations_flag = (
            f" --operations {shlex.quote(operations_file)}" if operations_file else ""
        )
        network.grad_checkpointing = options.grad_checkpointing
        if options.linear_probe:
            self.probe_images = probe_image_count(network, self.sampler.images)
        self._is_body_frozen = False

    def fit_probe(self, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        sample = np.sort(self.sampler.order(0)[: self.probe_images])
        evaluator = replace(self._evaluator(ledger), split="train", subset=sample)
        is_fitted = fit_linear_probe(self.network, evaluator, self.loss.label_smooth, after_round)
        if is_fitted:
            self.weights.broadcast_initial_weights()
        return is_fitted

    def _set_training_mode(self, epoch: int) -> None:
        """Put the network in training mode, and freeze the parts that `epoch` does not train."""
        is_body_frozen, heads = self.schedule.freezes_body(epoch), self.network.head_prefixes()
        if is_body_frozen != self._is_body_frozen:
            self._is_body_frozen = is_body_frozen
            self.graphs.discard()
            for name, parameter in self.network.named_parameters():
                parameter.requires_grad_(not is_body_frozen or name.startswith(heads))
        self.network.train()
        if self.schedule.freezes_batch_norm(epoch):
            for layer in self.network.modules():
                if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                    layer.eval()

    def train(
        self, epoch: int, cursor: int, contexts: Iterator[StepContext]
    ) -> Iterator[StepResult]:
        optimizer, image_size = self.optimizer, self.schedule.image_size_in(epoch)

        def forward_backward(
            images: Tensor, labels: Tensor, keep: Tensor | None, factors: Tensor
        ) -> Tensor:
            """Run forward and backward on a micro-batch, and return its loss and accuracy counts.

            `keep` is the drop-path mask. `factors` is [loss multiplier, Mixup weight].
            """
            with autocast(images.device, self.precision):
                outputs = forward(images, keep)
            # `factors` is a tensor so that a CUDA graph can be replayed with new values.
            loss = self.loss(outputs, labels, label_weight=factors[1])
            optimizer.backward(loss * factors[0])
            return batch_metrics(loss, outputs[0], labels)

        self._set_training_mode(epoch)
        # The fused kernels and the compiled network were built to train every layer.
        forward = self.network if self._is_body_frozen else self.compiled.forward
        (run_micro_batch,) = self.graphs.wrap(
            [self.compiled.with_eager_fallback(forward_backward)], self.example_inputs(epoch)
        )
        steps, drop_path = self.sampler.steps(epoch, cursor), partial(self.drop_path_factors, epoch)
        batches = self.data.feed(steps, epoch, image_size, drop_path)
        for context in contexts:
            optimizer.begin_step()
            step_metrics: list[Tensor] = []
            for _ in context.step.micro_batches:
                batch = next(batches)
                context.report_damage("train", batch.damaged, batch.outage)
                self.seed_dropout(epoch, batch.indices)
                metrics = run_micro_batch(
                    batch.images, batch.labels, batch.drop_path_factors, batch.loss_factors
                )
                if not batch.outage:
                    step_metrics.append(metrics)
            batches.prefetch()
            rates = self.schedule.step_settings(
                epoch, context.step.index_in_epoch, self.sampler.steps_per_epoch
            )
            outcome = optimizer.step(rates, *context.count_step())
            if outcome.applied:
                self.weights.average.update(context.number)
            yield StepResult(outcome, rates.lr, step_metrics)

    def drop_path_factors(self, epoch: int, indices: np.ndarray) -> Tensor | None:
        """Return the drop-path multipliers of the images at `indices`, or None without drop-path.

        The shape is edges × images. A multiplier is 0 where the edge is dropped, and 1 / (1 - drop
        probability) where it is kept.
        """
        rate = self.schedule.drop_path_rate(epoch)
        # The fused kernels were compiled and checked with factors, so they get them at rate 0 too.
        enabled = self.schedule.drop_path_prob > 0 if self.fused else rate > 0
        if not (self.network.edges and enabled):
            return None
        samples = uniform(
            (self.sampler.seed, Purpose.DROP_PATH, epoch), indices, self.network.edges
        )
        keep = np.ascontiguousarray((rate <= samples.T) / (1 - rate), np.float32)
        return torch.from_numpy(keep).to(self.data.device, non_blocking=True)

    def seed_dropout(self, epoch: int, indices: np.ndarray) -> None:
        """Seed torch from the epoch and batch, so that a resumed run draws the same dropout."""
        if self.network.is_stochastic:
            seed = derive_seed(self.sampler.seed, Purpose.DROPOUT, epoch, int(indices[0]))
            torch.manual_seed(seed)

    def example_inputs(self, epoch: int) -> list[ExampleMaker]:
        """Return functions that make random micro-batches, to capture and check CUDA graphs with.

        There is one function for each micro-batch size that this rank will see, largest first.
        """
        image_size, classes = self.schedule.image_size_in(epoch), self.network.spec.classes

        def example(count: int, seed: int) -> GraphInputs:
            images, labels, factors = dummy_batch(image_size, classes, self.optimizer, count, seed)
            return (
                images,
                labels,
                self.drop_path_factors(epoch, seed * count + np.arange(count)),
                factors,
            )

        return [
            partial(example, n)
            for n in sorted(self.sampler.local_micro_batch_sizes(), reverse=True)
        ]

    def _evaluator(self, ledger: DamagedImageTracker) -> Evaluator:
        data, world = self.data, self.optimizer.world
        return Evaluator(world, data.loader, data.augmenter, ledger, data.val_batch_size)

    def evaluate(self, ledger: DamagedImageTracker, after_round: AfterRound) -> Score | None:
        evaluator = self._evaluator(ledger)
        with self.optimizer.consensus(), self.weights.average.applied(self.optimizer.world):
            logits = self._validation_forward()
            return evaluator.score(lambda images: (logits(images), None), after_round)

    def _validation_forward(self) -> GraphFunction:
        """Return a function from validation images to their logits, in fp32 and evaluation mode.

        Full batches are replayed as a CUDA graph, unless CUDA graphs are off or have failed in
        training.
        """
        network, data = self.network.eval(), self.data
        spec, count = network.spec, min(data.val_batch_size, len(self.sources["val"]))

        @torch.no_grad()
        @exact_fp32()
        def logits(images: Tensor) -> Tensor:
            return network(images)[0]

        def example(seed: int) -> GraphInputs:
            return dummy_batch(spec.image_size, spec.classes, self.optimizer, count, seed)[:1]

        self.validation_graphs.enabled &= self.graphs.enabled
        return self.validation_graphs.wrap([logits], [example])[0]

    def describe(self, experiment: Experiment) -> list[str]:
        spec, cost = experiment.network, experiment.cost
        excesses = budget_excesses(experiment.provenance.cell_origin, spec, cost)
        lines = [*network_lines(spec, cost), *(f"Budget: {phrase}" for phrase in excesses)]
        if self.probe_images:
            lines.append(
                f"Linear probe: the classifier is first fitted on the frozen features of "
                f"{self.probe_images:,} images"
            )
        return lines

    def load_state_dict(self, saved: TrainingState | None) -> None:
        self.weights.load_state_dict(saved)

    def state_dict(self) -> TrainingState | None:
        return self.weights.state_dict()

    def data_wait_seconds(self) -> float:
        return self.data.loader.wait_seconds

    def workload_key(self, epoch: int) -> tuple[int, bool, bool]:
        schedule = self.schedule
        drops_paths = schedule.drop_path_rate(epoch) > 0
        return schedule.image_size_in(epoch), drops_paths, schedule.freezes_body(epoch)

    def load_seconds(self) -> float:
        return self.data.load_seconds()

    def final_lines(self, progress: RunProgress, folder: Path) -> list[str]:
        if self.uses_demo_data or not (folder / BEST).exists():
            return []
        best, run = shlex.quote(str(folder / BEST)), shlex.quote(str(folder))
        return [
            f"The best network is {folder / BEST}. To see the curves, and to label images:",
            f"  hvdarts report {run} --output report.html",
            f"  python infer.py --checkpoint {best}{self.operations_flag} IMAGE_OR_FOLDER",
        ]

    def close(self) -> None:
        super().close()
        self.data.loader.close()
