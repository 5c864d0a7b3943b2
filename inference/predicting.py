"""Predicting labels for images given as files, folders or text files of paths.

Results are written as they are computed, in the order of the inputs.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from hvdarts.inference import writers
from hvdarts.inference.session import InferenceContext, output_files
from hvdarts.loaders.batches.sampler import evaluation_rounds
from hvdarts.loaders.batches.worker import BatchRequest, RawBatch
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.listing import list_images_recursively
from hvdarts.loaders.files.source import FileStore, ImageSource, NameList
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.models.networks import Network
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import encoded_as

LIST_SUFFIXES = (".txt", ".lst", ".list")


def _read_list_file(path: Path) -> Iterator[str]:
    """Yield the image paths in a text file that has one path per line.

    A relative path is looked up beside the text file first, and then in the working directory.
    """
    for _, line in numbered_lines(path):
        name = line[1:-1] if line[0] == line[-1] == '"' else line
        beside = os.path.join(path.parent, name)
        yield beside if os.path.exists(beside) else name


def expand_inputs(inputs: list[str]) -> NameList:
    """Return the paths of all images in `inputs`: image files, folders, or text files of paths."""
    blocks = []
    for text in inputs:
        if os.path.isdir(text):
            try:
                blocks.append(
                    list_images_recursively(Path(text), os.path.join(text, ""), ListingIndex(text))
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
                ) from None
        else:
            is_list = text.lower().endswith(LIST_SUFFIXES)
            blocks.append(
                NameList.from_strings(_read_list_file(Path(text)) if is_list else [text]).block
            )
        if not blocks[-1]:
            raise UsageError(
                f"{text} holds no images. Give image files, folders or a list of them."
            )
    return NameList(b"".join(blocks))


class Predictor:
    """Computes the top-k labels of each image in a batch, and optionally its pooled features."""

    def __init__(self, session: InferenceContext, network: Network) -> None:
        self.network, self.augmenter = network, session.augmenter
        self.labels = session.trained.labels
        self.top_k = min(session.options.top_k, len(self.labels))
        self.wants_features = session.options.features is not None
        self._pooled = torch.empty(0)
        classifier = network.get_submodule(network.head_names()[-1])
        classifier.register_forward_pre_hook(lambda _, inputs: self._store_features(inputs[0]))

    def _store_features(self, features: Tensor) -> None:
        """Keep the input of the classifier layer as this batch's features, one vector per image.

        A feature map is first averaged over its height and width.
        """
        self._pooled = features if features.ndim == 2 else features.mean((2, 3))

    @torch.no_grad()
    def __call__(
        self, batch: RawBatch, indices: list[int], source: ImageSource
    ) -> tuple[list[writers.Prediction], np.ndarray | None]:
        """Return the top-k labels of each image in `batch`, and the images' pooled features.

        Without the --features flag, None is returned in place of the features. An image that could
        not be read gets an error message in place of labels, and NaN features.
        """
        torch.manual_seed(indices[0])  # For random operations, such as `noise`.
        with exact_fp32():
            logits, _ = self.network(self.augmenter(batch.images))
        top = logits.softmax(1).topk(self.top_k)
        rows = []
        for index, class_indices, probabilities in zip(
            indices, top.indices.tolist(), top.values.tolist(), strict=True
        ):
            error = batch.damaged.get(index, "")
            labels = [] if error else [self.labels[class_index] for class_index in class_indices]
            rows.append(
                writers.Prediction(source.name(index), labels, probabilities[: len(labels)], error)
            )
        if not self.wants_features:
            return rows, None
        features = self._pooled.cpu().numpy().copy()
        features[[bool(row.error) for row in rows]] = np.nan
        return rows, features


def _open_outputs(
    session: InferenceContext, inputs: list[str], top_k: int, files: ExitStack
) -> tuple[writers.PredictionWriter, BinaryIO | None]:
    """Open the --output and --features files, and return (prediction writer, features file).

    Without --output the writer prints to the terminal, and without --features the second value is
    None. Both files have temporary names until the ExitStack `files` closes without an error.
    """
    outputs = output_files(session.options, inputs)
    output, features = outputs.get("--output"), outputs.get("--features")
    feature_file = files.enter_context(features.open()) if features else None
    if output is None:
        return writers.to_terminal(session.log), feature_file
    file = files.enter_context(output.open())
    if output.path.suffix.lower() == ".csv":
        return writers.to_csv(file, top_k), feature_file
    return writers.to_json_lines(file), feature_file


def predict(session: InferenceContext, inputs: list[str]) -> int:
    """Predict labels for images, and print them or write them to the --output file.

    `inputs` holds image files, folders, or text files of paths. All ranks must call this. Returns
    the exit code: 1 if no image could be read, and otherwise 0.
    """
    world, log = session.world, session.log
    with encoded_as(session.options.encoding):
        names = run_on_rank_0(world, lambda: expand_inputs(inputs))
    source = ImageSource(names, [""], np.zeros(len(names), np.int32), FileStore(Path()))
    with synchronised_errors(world):
        network, loader = (session.make_network(True), session.make_loader(source))
    predictor = Predictor(session, network)

    def rounds() -> Iterator[np.ndarray]:
        return evaluation_rounds(len(source), session.batch_size, world.rank, world.size)

    batches = loader.batches(BatchRequest("val", indices) for indices in rounds() if len(indices))
    done = failed = 0
    with ExitStack() as files:
        write, feature_file = (
            _open_outputs(session, inputs, predictor.top_k, files)
            if world.is_main
            else (None, None)
        )
        for indices in rounds():
            local_results = (
                predictor(next(batches), indices.tolist(), source) if len(indices) else ([], None)
            )
            for rows, features in world.gather(local_results):
                done, failed = done + len(rows), failed + sum(bool(row.error) for row in rows)
                if write is not None:
                    for row in rows:
                        write(row)
                if feature_file and features is not None:
                    writers.append_features(feature_file, features, len(source))
            session.watchdog.expect("prediction")
            if session.options.output:
                log.progress("predicting", done, len(source), f"{done:,} of {len(source):,} images")
    log.close_bar()
    loader.close()
    if session.options.output:
        log.info(f"Wrote {done:,} rows to {session.options.output}.")
    if failed:
        log.warn(f"{failed:,} of {done:,} files could not be read; their rows say why.")
    world.barrier()
    return int(failed == done)
