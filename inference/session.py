"""The set-up that scoring and predicting share: the checkpoint, its network and an image loader."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvdarts.exchange.world import World
from hvdarts.inference.options import InferOptions
from hvdarts.inference.trained_model import TrainedModel, read_trained_model
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.loader import BatchLoader
from hvdarts.loaders.batches.settings import Augmentation
from hvdarts.loaders.batches.worker import BatchMaker
from hvdarts.loaders.files.source import ImageSource
from hvdarts.models.files.loading import split_key
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.networks import Network
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.checks import check_shared_memory
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.errors import UsageError


def output_files(options: InferOptions, images: Sequence[str] = ()) -> dict[str, OutputFile]:
    """Return the files that --output and --features name, by flag.

    `images` holds the command's positional arguments. It is empty when --data is scored.
    """
    inputs = [
        *(split_key(options.checkpoint or "")[0], options.arch, options.operations),
        *(options.data, options.train_dir, options.val_dir, options.val_labels, options.classes),
        *(name for name in images if not os.path.isdir(name)),
    ]
    scoring_kind = "review" if options.writes_review else "score"
    outputs = (
        ("--output", options.output, "predictions" if images else scoring_kind),
        ("--features", options.features, "features"),
    )
    return {
        flag: OutputFile(Path(name), kind, flag, options.overwrite, inputs)
        for flag, name, kind in outputs
        if name
    }


def read_for_inference(options: InferOptions) -> TrainedModel:
    """Read and return the model in the --checkpoint file.

    Flags such as --mean override the model's stored preprocessing.
    """
    if options.checkpoint is None:
        raise UsageError("Name the network with --checkpoint FILE, such as a model_best.pth.tar.")
    operations_options = options.operations, options.accept_changed_code
    trained = read_trained_model(
        options.checkpoint,
        options.arch,
        *operations_options,
        takes=(".onnx",),
        image_size=options.image_size,
    )
    same_size = options.image_size in (None, trained.preprocessing.image_size)
    if trained.stored.onnx and (options.features or options.fold is False or not same_size):
        raise UsageError(
            f"{options.checkpoint} is an ONNX export, which has BatchNorm folded, takes one image "
            "size and gives only logits. For --no-fold, --image-size or --features, use the "
            "checkpoint that it was exported from."
        )
    # The result is broadcast, so drop the optimizer state and the history, which no rank needs.
    trained = replace(trained, stored=replace(trained.stored, content={}))
    if options.class_order == "text" and not trained.stored.has_class_names:
        trained = replace(trained, classes=sorted(trained.classes))
    trained = trained.with_normalisation(mean=options.mean, std=options.std)
    return trained.with_image_settings(options.image_size, options.exif)


@dataclass(frozen=True)
class InferenceContext:
    """What infer.py needs to score or label images: the model, options, ranks, device and log."""

    options: InferOptions
    trained: TrainedModel
    world: World
    machine: Machine
    watchdog: Watchdog
    log: Log

    def __post_init__(self) -> None:
        for note in self.trained.notes:
            self.log.info(note, stream=sys.stderr)

    @property
    def batch_size(self) -> int:
        return self.options.batch_size or self.trained.stored_option("val_batch_size", 128)

    @property
    def augmenter(self) -> Augmenter:
        return Augmenter(self.trained.preprocessing, self.machine.device)

    def make_network(self, fold_by_default: bool) -> Network:
        """Build the trained network on this rank's device.

        BatchNorm is folded into the convolutions with --fold. If neither --fold nor --no-fold is
        given, `fold_by_default` decides.
        """
        network = self.trained.stored.build()
        folds = fold_by_default if self.options.fold is None else self.options.fold
        if folds and not self.trained.stored.onnx:
            network = fold_batch_norm(network)
        return network.to_device(self.machine.device)

    def make_loader(self, source: ImageSource, wait_for_storage: bool = False) -> BatchLoader:
        """Return a loader of unaugmented batches from `source`.

        With `wait_for_storage`, reads are retried for a while if the storage is unreachable.
        """
        settings, batch = self.trained.preprocessing, min(self.batch_size, len(source))
        check_shared_memory(self.machine, self.world.local_size, batch, settings.image_size)
        timeout = self.options.timeout if wait_for_storage else None
        maker = BatchMaker({self.options.split: source}, settings, Augmentation(), timeout)
        return BatchLoader(maker, self.machine.loader_workers, self.machine.device)
