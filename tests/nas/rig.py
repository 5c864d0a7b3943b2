"""Published keys as the lean supernet's, and a search that is small enough to read at a glance."""

import re
from functools import partial

import torch

from exchange.flat import FlatNetwork
from exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from models.kernels.dense_maps import dense
from models.ops.operations import OPERATIONS
from nas.gradients import Gradients, VirtualStep, first_order, second_order
from nas.passes import Wanted, run_pass
from nas.supernet.network import Supernet

RATE = 0.025
_EDGES = re.compile(r"cells\.(\d+)\.leaving\.(\d+)\.(\w+)\.(\d+)\.(.*)")


def as_lean(published, spec, keys):
    """The tensors for the lean supernet's `keys`. A shared pool takes its first edge's."""

    def find(key):
        if not (match := _EDGES.fullmatch(key)):
            return published[re.sub(r"(preprocess\d)\.(\d)", r"\1.op.\2", key)]
        cell, state, kind, column, rest = match.groups()
        numbers = [i for i, (_, source) in enumerate(spec.edges) if source == int(state)]
        prefixes = [f"cells.{cell}._ops.{number}._ops.{column}." for number in numbers]
        if kind == "shared":
            return published[prefixes[0] + rest.removeprefix("op.")]
        if kind == "separate":
            edge, rest = rest.split(".", 1)
            return published[prefixes[int(edge)] + rest]
        _, block, layer, name = rest.split(".")
        index = 4 * int(block) + int(layer) + 1
        return torch.cat([published[f"{prefix}op.{index}.{name}"] for prefix in prefixes])

    return {key: find(key) for key in keys}


def lean_copy(plain, spec, operations=OPERATIONS):
    supernet = Supernet(spec, operations).double().placed(torch.device("cpu"))
    supernet.load_state_dict(as_lean(plain.state_dict(), spec, supernet.state_dict()))
    return supernet


def alone(tensor):
    return tensor


class Search:
    def __init__(self, supernet, architecture, architecture_rate=3e-4):
        self.supernet, self.architecture = supernet, architecture
        self.flat, self.alphas = FlatNetwork(supernet), FlatNetwork(architecture)
        self.rates = Rates(architecture_rate)
        sgd = OptimizerSettings(weight_decay=3e-4, grad_clip=5)
        adam = OptimizerSettings(optimizer="adam", momentum=0.5, weight_decay=1e-3)
        self.sgd, self.adam = (
            FlatOptimizer(flat, settings, flat.weights, flat.gradient)
            for flat, settings in ((self.flat, sgd), (self.alphas, adam))
        )

    def gradients(self, batch, wanted):
        images, labels = batch
        found = Gradients(self.flat.gradient.zero_(), self.alphas.gradient.zero_())
        factor = images.new_tensor(1 / len(labels))
        loss, _ = run_pass(self.supernet, self.architecture, wanted, dense(images), labels, factor)
        self.loss = loss * factor
        return found

    def architecture_gradient(self, training, validation, unrolled, average=alone):
        training, validation = (partial(self.gradients, b) for b in (training, validation))
        if not unrolled:
            return first_order(validation, average)
        state = next(iter(self.sgd.inner.state.values()), {})
        step = VirtualStep(RATE, 0.9, 3e-4, state.get("momentum_buffer"))
        statistics = (self.flat.statistics, self.flat.counters)
        return second_order(training, validation, average, self.flat.weights, statistics, step)

    def update_architecture(self, gradient):
        self.alphas.gradient.copy_(gradient)
        self.adam.step(self.rates, self.adam.norm(self.rates))

    def update_weights(self, training):
        """Returns the gradient's norm before the clip."""
        self.gradients(training, Wanted.WEIGHTS)
        norm = self.sgd.norm(Rates(RATE))
        self.sgd.step(Rates(RATE), norm)
        return norm
