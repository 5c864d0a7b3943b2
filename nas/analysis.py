"""Loads the supernet of a stored search, so that a user can analyse it in Python."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.files.loading import check_code_change
from hvdarts.models.ops.importing import changed_files
from hvdarts.models.ops.seeding import seeded
from hvdarts.models.ops.user_file import all_operations, read_operations
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.hooks import HookRunner
from hvdarts.nas.learning.stages import SearchStages, stage_seed, tensor_shapes
from hvdarts.nas.method import Progress
from hvdarts.nas.method_loading import import_method_file
from hvdarts.nas.methods import DEFAULT_METHOD, USER_METHOD
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.nas.warm_start import read_search_checkpoint
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.utils.errors import UsageError


class LoadedSupernet(nn.Module):
    """A trained supernet together with its architecture parameters (α) and derived genotype.

    Calling it on images returns logits, under the mixing weights stored in the checkpoint.
    """

    mixing: Tensor  # Cells × edges × the supernet's columns.

    def __init__(
        self, supernet: Supernet, architecture: Architecture, mixing: Tensor, checkpoint: Checkpoint
    ) -> None:
        super().__init__()
        self.supernet = supernet
        self._to_columns = architecture.to_columns
        space = architecture.space
        self.register_buffer("mixing", mixing)
        arch_state = (checkpoint.state.task or {})["architecture"]
        self.alpha: Tensor | None = arch_state.get("alpha")
        self.state = {name: value for name, value in arch_state.items() if name != "alpha"}
        self.candidates, self.edges = space.names, space.edges
        self.genotype: str | None = (checkpoint.progress.last_row or {}).get("genotype")
        self.classes = checkpoint.experiment.classes
        self.preprocess = checkpoint.experiment.preprocessing

    def forward(self, images: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the logits for `images`.

        Pass `weights`, shaped like α, to mix the candidate operations with them instead of with the
        mixing weights from the checkpoint.
        """
        mixing = self.mixing if weights is None else self._to_columns(weights.cpu()).to(self.mixing)
        return self.supernet(images.contiguous(memory_format=torch.channels_last), mixing)


def load_supernet(
    run: str | Path,
    operations: str | Path | None = None,
    method: str | Path | None = None,
    *,
    accept_changed_code: bool = False,
) -> LoadedSupernet:
    """Load the supernet of a search, on the CPU and in evaluation mode.

    `run` is the search's run folder or one of its checkpoints. `operations` and `method` are the
    Python files, if any, that were given to search.py as --operations and --method. The method's
    file is needed only if it changes the supernet's layers. Set `accept_changed_code` to use
    files that were edited after the search. Bad input raises a `hvdarts.models.ModelError`.
    """
    try:
        return _load_supernet(run, operations, method, accept_changed_code)
    except UsageError as error:
        raise ModelError(str(error)) from None


def _load_supernet(
    run: str | Path, operations: str | Path | None, method: str | Path | None, accepted: bool
) -> LoadedSupernet:
    """Rebuild a search's supernet from its checkpoint, and load the stored weights into it."""
    checkpoint = read_search_checkpoint(run)
    provenance, task = checkpoint.experiment.provenance, checkpoint.state.task or {}
    options = cast(ResolvedSearch, checkpoint.experiment.options)
    network = checkpoint.experiment.network
    if network.operations:
        file = read_operations(operations)
        if not file:
            raise network.operations.missing_error(run)
        check_code_change(file.changes_since(network.operations), str(operations), run, accepted)
        network = replace(network, operations=replace(file, names=network.operations.names))
    if options.method == USER_METHOD and method:
        _, hashes = import_method_file(str(method), options.seed)
        check_code_change(changed_files(provenance.method, hashes), str(method), run, accepted)
        options = replace(options, method_file=str(method))
    elif options.method == USER_METHOD:
        options = replace(options, method=DEFAULT_METHOD, method_file=None)
    spec = SupernetSpec.from_dict(task["supernet"]) if "supernet" in task else None
    spec = spec or SearchStages(options, network).spec(0, options.first_space)
    # With the search's seed, `adapt` makes the same random choices as it did in the search.
    with seeded(stage_seed(options.seed, task.get("stage", 0))):
        hooks = HookRunner(options, spec.space)
        known_operations = all_operations(network.operations)
        supernet = Supernet(spec, known_operations, lambda edges: hooks.call("adapt", edges))
        architecture = Architecture(hooks, spec)
    hooks.watch(supernet)
    if tensor_shapes(supernet.state_dict()) != tensor_shapes(checkpoint.state.state_dict):
        raise UsageError(
            f"{run} was searched with a method that changes the supernet's layers. Pass that "
            "method's file as method=."
        )
    supernet.load_state_dict(checkpoint.state.state_dict)
    hooks.layer_settings.load_state_dict(task.get("layers", {}))
    mixing = task.get("mixing")
    if mixing is None:  # Older checkpoints do not store the mixing weights.
        architecture.load_state_dict(task["architecture"])
        mixing = architecture.mixing(Progress(0, options.epochs)).detach()
    return LoadedSupernet(
        supernet.to_device(torch.device("cpu")), architecture, mixing, checkpoint
    ).eval()
