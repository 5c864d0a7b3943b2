"""A test rig that runs the real search step in float64, beside a plain reference supernet."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.world import World
from hvdarts.models.kernels.channels_last import to_channels_last
from hvdarts.models.ops.operations import OPERATIONS, Operation
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.deriving import CellDeriver
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.evaluator import HeldOutEvaluator
from hvdarts.nas.learning.hooks import HookRunner
from hvdarts.nas.learning.stages import SearchStages
from hvdarts.nas.method import Progress
from hvdarts.nas.options import SearchOptions
from hvdarts.nas.supernet.network import Supernet
from hvdarts.training.data import DeviceBatch
from hvdarts.training.optimizer import distributed_optimizer
from tests.nas import golden

LR = 0.025
SMALL = {"nodes": 2, "init_channels": 4, "layers": 3, "image_size": 9}
START = Progress(0, 50, step=1)
_EDGES = re.compile(r"cells\.(\d+)\.leaving\.(\d+)\.(\w+)\.(\d+)\.(.*)")


def convert_plain_state(published, spec, keys):
    """Convert the plain supernet's tensors to the state-dict `keys` of our optimised supernet.

    A pool that several edges share takes the tensors of its first edge.
    """

    def find(key):
        match = _EDGES.fullmatch(key)
        if not match:
            return published[re.sub(r"(preprocess\d)\.(\d)", r"\1.op.\2", key)]
        cell, state, mode, column, rest = match.groups()
        prefixes = [
            f"cells.{cell}._ops.{number}._ops.{offered.index(int(column))}."
            for number, (_, source) in enumerate(spec.space.edges)
            if source == int(state)
            and int(column) in (offered := spec.edge_columns(spec.kinds[int(cell)], number))
        ]
        if mode == "shared":
            return published[prefixes[0] + rest.removeprefix("op.")]
        if mode == "separate":
            edge, rest = rest.split(".", 1)
            return published[prefixes[int(edge)] + rest]
        _, block, layer, name = rest.split(".")
        index = 4 * int(block) + int(layer) + 1
        return torch.cat([published[f"{prefix}op.{index}.{name}"] for prefix in prefixes])

    return {key: find(key) for key in keys}


def stages_of(recipe="darts", classes=10, **flags):
    """Return the stages of a search with this recipe and these flags, on 32-pixel images."""
    flags = {"precision": "fp32", "arch_start_epoch": 0} | SearchOptions.expand_shorthands(flags)
    options = resolve(RunRequest(recipe, {}, flags, options_type=SearchOptions), 1, DataTraits(32))
    sizes = ("network", "init_channels", "layers", "image_size")
    sizes = {name: getattr(options, name) for name in sizes}
    return SearchStages(options, NetworkSpec(name="", classes=classes, **sizes))


def as_micro_batches(batch):
    """Wrap (images, labels) as the list of one micro-batch that a search step takes."""
    images, labels = batch
    factors = images.new_tensor([1 / len(labels), 1])
    return [DeviceBatch(to_channels_last(images), labels, None, factors, np.zeros(1), {})]


class Rig:
    """One stage of a search on a single rank, with its supernet, α and optimizers exposed."""

    def __init__(
        self,
        recipe="darts",
        stage=0,
        stage_space=None,
        user_operations=None,
        plain=True,
        dtype=torch.float64,
        **flags,
    ):
        """Build the stage, in the given search space or else the recipe's.

        With `plain`, a reference supernet is built too, and the weights and α are set as in
        `golden`.
        """
        self.stages = stages_of(recipe, **flags)
        options = self.options = self.stages.options
        hooks = HookRunner(options, stage_space or options.first_space)
        self.spec = spec = self.stages.spec(stage, stage_space or options.first_space)
        operations = OPERATIONS | {
            name: Operation(build) for name, build in (user_operations or {}).items()
        }
        supernet = Supernet(spec, operations, partial(hooks.call, "adapt"))
        self.supernet = supernet.to(dtype).to_device(torch.device("cpu"))
        self.architecture = Architecture(hooks, spec).to(dtype)
        self.method = self.architecture.method
        if plain:
            self.plain = golden.plain_supernet(spec, user_operations)
            golden.fill_architecture(self.architecture)
            self.copy_plain()
        self.optimizer = distributed_optimizer(supernet, options, World())
        self.learner = Architect(supernet, self.architecture, self.optimizer)

    def copy_plain(self):
        """Copy the plain supernet's weights into our supernet."""
        state = convert_plain_state(self.plain.state_dict(), self.spec, self.supernet.state_dict())
        self.supernet.load_state_dict(state)

    def run_callback(self, hook, progress=START):
        self.architecture.run_callback(hook, HeldOutEvaluator(self.learner, None, 0), progress)

    def mixing(self, purpose="score"):
        return self.architecture.mixing(replace(START, purpose=purpose))

    def gradients(self, batch, target):
        """Return the `target` gradients on `batch`, and store the mean loss in `self.loss`."""
        metrics, mixing = [], self.learner._set_mixing(replace(START, purpose="alpha"))
        gradients = self.learner._accumulate_gradients(
            as_micro_batches(batch), mixing, metrics, target
        )
        self.loss = metrics[0][0] / len(batch[1])
        return gradients

    def step(self, training, validation, progress=START):
        """Take one bilevel step, and return the training loss."""
        self.optimizer.begin_step()
        self.run_callback("before_step", progress)
        update = partial(self.optimizer.step, LrSetting(LR), ControlFlags())
        _, metrics = self.learner.step(
            as_micro_batches(training),
            as_micro_batches(validation),
            LrSetting(LR),
            progress,
            update,
        )
        return metrics[0][0] / len(training[1])

    def cells(self, scores=None):
        """Derive the cell from `scores`, or by default from the current α."""
        architecture, limit = self.architecture, self.options.max_skips
        deriver = CellDeriver(
            architecture.space, architecture.choose, limit, None, self.method.by_source
        )
        return deriver.derive(architecture.scores(START) if scores is None else scores, False).cells
