"""Pack a data set into a few large files, for file systems that choke on many small ones.

    hvdarts pack /imagenet /scratch/imagenet-pack
    horovodrun -np 8 python train.py --data /scratch/imagenet-pack

Validation and test images are copied unchanged. Training images are shrunk unless you pass
--original. With --raw they are stored as decoded pixels, so that a few CPU cores can feed a GPU,
at about nine times the disk space. Run the same command again to resume after an interruption,
or to update the output after source images have changed.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import save

from hvdarts.config.options import CLASS_FOLDERS, CLASS_ORDERS
from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.content_hashes import CONTENT, PARTIAL, has_only_partial_hashes
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, FileStore, ImageSource, NameList
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.loaders.sets.data_provenance import hash_dataset
from hvdarts.loaders.sets.datasets import split_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.group_hold_out import describe_groups
from hvdarts.loaders.sets.layouts.pack import (
    DESCRIPTION_FILE,
    ENCODED_VERSION,
    RAW_VERSION,
    index_file,
    pack_info,
    read_pack_description,
    shard_checksums,
    verify_shard,
)
from hvdarts.loaders.sets.scoring_splits import open_test
from hvdarts.loaders.sets.splitting import SplitPlan
from hvdarts.loaders.sets.stale_packs import require_current_pack
from hvdarts.models.provenance import BY_GROUP, HELD_OUT
from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import mark_files_changed, parse_flags, run_command
from hvdarts.tools.pack_folder import PackFolder
from hvdarts.tools.pack_images import PackEncoding
from hvdarts.tools.pack_shards import Shard, ShardIndexEntries, plan_shards
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.files import require_writable, write_atomically
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import OptionParser, option
from hvdarts.utils.parallel import forked_map

T = TypeVar("T")
R = TypeVar("R")
Planner = Callable[[dict[str, ImageSource]], dict[str, list[Shard]]]


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    raw: bool = option(False, "Store the training images as decoded pixels.")
    original: bool = option(False, "Do not shrink or re-encode the training images.")
    long_side: int = option(400, "Shrink training images to this long side, in pixels.", min=32)
    quality: int = option(90, "JPEG quality of the shrunk images.", min=1, max=100)
    shard_images: int = option(10_000, "Images in each tar file.", min=1)
    workers: int | None = option(None, "Processes. Default: one for each core.", min=1)
    val_dir: str | None = option(None, "Class folders to validate on.", metavar="DIR")
    val_labels: str | None = option(None, "Labels for a flat validation folder.", metavar="FILE")
    val_fraction: float = option(0.1, "Held out when the data has no split.", above=0, below=1)
    class_folders: str | None = option(None, "As for train.py.", choices=CLASS_FOLDERS)
    class_order: str | None = option(None, "As for train.py.", choices=CLASS_ORDERS)
    encoding: str | None = option(None, "As for train.py.", metavar="NAME")
    group_by: str | None = option(None, "As for train.py.", metavar="COLUMN|folder|PATTERN|none")
    accept_changed_data: bool = option(False, "Pack a pack although its own source has changed.")
    overwrite: bool = option(False, "Replace a tar file that the pack has no record of writing.")

    @property
    def stored_as(self) -> PackEncoding:
        """The size and format in which `hvdarts pack` stores the training images."""
        if self.original:
            return PackEncoding(raw=self.raw)
        return PackEncoding(self.long_side, None if self.raw else self.quality, self.raw)


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e10 else f"{size / 1e6:,.1f} MB"


def _pack_description(dataset: Dataset, paths: DataPaths, options: PackOptions) -> dict[str, Any]:
    """Return a dict that says which data `hvdarts pack` is copying, and with which settings.

    The dict is saved in the output folder's pack.json.
    """
    source = {
        name: getattr(paths, name)
        for name in ("class_folders", "class_order", "encoding", "group_by")
    }
    locations = {name: getattr(paths, name) for name in ("data", "val_dir", "val_labels")}
    source |= {name: os.path.abspath(text) for name, text in locations.items() if text}
    if dataset.val_origin == HELD_OUT:
        source["val_fraction"] = dataset.read_options["val_fraction"]
    return {
        "version": RAW_VERSION if options.raw else ENCODED_VERSION,
        "fingerprint": dataset.fingerprint,
        "classes": list(dataset.classes),
        "mirror": dataset.mirror,
        "val_origin": dataset.val_origin,
        "raw": options.raw,
        "long_side": options.stored_as.long_side,
        "quality": options.stored_as.quality,
        "shard_images": options.shard_images,
        "content": dataset.partial_hash,
        "rule": dataset.split_rule
        if dataset.held_out or not dataset.pack
        else dataset.pack.split_rule,
        "shrunk_before": dataset.pack.shrunk if dataset.pack else "",
        "grouped_by": dataset.train.grouped_by,
        "group_column": dataset.train.group_column,
        "source": source,
    }


class _ShardPool:
    """A process pool with a progress bar, for running a function on each tar file of images."""

    def __init__(self, count: int, log: Log) -> None:
        self.count, self.log = count, log

    def map(self, title: str, work: Callable[[T], R], shards: Sequence[T]) -> list[R]:
        results, total = [], len(shards)
        for result in forked_map(lambda n: work(shards[n]), range(total), min(self.count, total)):
            results.append(result)
            self.log.progress(title, len(results), total, f"shard {len(results)} of {total}")
        self.log.close_bar()
        return results


def _plan_test_split(
    paths: DataPaths, index: ListingIndex, dataset: Dataset, plan: Planner, workers: _ShardPool
) -> dict[str, list[Shard]]:
    """Decide which test images go into which tar file; return {"test": list of planned files}.

    Return {} if the test split is missing or unreadable. An unreadable split only causes a warning,
    since training does not need test images.
    """
    if not dataset.test_origin:
        return {}
    try:
        test, owner = open_test(paths, index).source, f"the training images in {paths} lack"
        test = match_classes(test, dataset.classes, owner, "test")
        planned = plan({"test": test})
        fault = next(
            filter(None, workers.map("reading test", Shard.first_read_error, planned["test"])), None
        )
    except UsageError as error:
        fault = str(error)
    if fault:
        workers.log.warn(f"The pack gets no test split. {fault}")
        return {}
    workers.log.notes([*test.notes, f"The test split has {len(test):,} images."])
    return planned


def _require_separate_folder(out: Path, paths: DataPaths, sources: list[ImageSource]) -> None:
    """Raise a UsageError if the output folder `out` is inside the input data or holds input files.

    Symbolic links are resolved before the paths are compared.
    """
    target, stores = out.resolve(), [source.store for source in sources]
    folders = [Path(text) for text in (paths.data, paths.val_dir) if text]
    if folders[0].is_dir():  # A manifest takes only what it names from the folder around it.
        folders += [store.root for store in stores if isinstance(store, FileStore)]
    for folder in folders:
        if target.is_relative_to(folder.resolve()):
            raise UsageError(
                f"{out} lies inside {folder}, and would become part of it. Choose a folder outside."
            )
    for file in (f for store in stores if isinstance(store, RangeStore) for f in store.files):
        if file.resolve().parent == target:
            raise UsageError(f"{out} holds {file}, which is being packed. Choose a new folder.")


def _require_disk_space(out: Path, shards: list[Shard], workers: _ShardPool) -> None:
    """Raise a UsageError unless the disk of `out` has room for the planned tar files in `shards`.

    If there is room, print how much space the files need.
    """
    # A shard that is packed again stays on disk until its replacement is complete.
    freed = sorted((shard.size_on_disk for shard in shards), reverse=True)[workers.count :]
    needed = max(0, sum(workers.map("measuring", Shard.size, shards)) - sum(freed))
    free = shutil.disk_usage(next(filter(Path.exists, (out, *out.absolute().parents)))).free
    space = f"needs {_format_bytes(needed)} of disk, and {_format_bytes(free)} are free"
    if needed > free:
        raise UsageError(
            f"The raw pack in {out} {space}. Free some space, choose another disk or a lower "
            "--long-side, or pack without --raw."
        )
    workers.log.info(f"The raw pack {space}.")


def _outdated_shards(folder: PackFolder, shards: list[Shard], workers: _ShardPool) -> list[Shard]:
    """Return the tar files in `shards` that are missing, damaged or out of date in `folder`."""
    present = [shard for shard in shards if shard.path.exists()]
    is_current = workers.map(
        "comparing", lambda s: s.matches(folder.records.get(s.path.name)), present
    )
    kept = {shard.path for shard, matches in zip(present, is_current, strict=True) if matches}
    repacked = [shard.path.name for shard in present if shard.path not in kept]
    if repacked:
        workers.log.info(
            f"Packing {join_first(repacked)} again: damaged, changed in the source, or of unknown "
            "content."
        )
    return [shard for shard in shards if shard.path not in kept]


def _build_index(shards: list[Shard], listings: list[ShardIndexEntries]) -> bytes:
    """Return the bytes of a split's index file, which says where each image lies in the tar files.

    `shards` are the split's tar files, and `listings` has each file's image positions and hashes.
    The index also stores every image's name and label.
    """
    source, (spans, sums, hashes) = shards[0].source, zip(*listings, strict=True)
    names = NameList.from_strings(map(source.name, range(len(source))))
    arrays: dict[str, np.ndarray] = {
        "names": np.frombuffer(names.block, np.uint8),
        "labels": source.labels.astype(np.int32),
        "ranges": RangeStore.from_spans([shard.path for shard in shards], spans).ranges,
        "sums": np.concatenate(sums),
    }
    hashes_by_kind = np.concatenate(hashes).T.copy()
    arrays["marks"] = hashes_by_kind[PARTIAL]
    if not has_only_partial_hashes(source):
        arrays["contents"] = hashes_by_kind[CONTENT]
    if source.groups is not None:
        arrays["groups"] = source.groups
    return save(arrays)


@contextmanager
def _explaining_write_errors(out: Path) -> Iterator[None]:
    """Turn an OSError in the block into a UsageError that says how to resume packing."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {out}: {error}. Free some space, or fix the path or its permissions; "
            "the same command then goes on."
        ) from None


def _write_pack(
    folder: PackFolder, splits: dict[str, list[Shard]], outdated: list[Shard], workers: _ShardPool
) -> int:
    """Write the output of `hvdarts pack`, and return the total bytes of its tar and index files.

    `splits` lists every tar file of each data split. `outdated` lists the tar files that are
    missing or have changed; the others are not written again.
    """
    if outdated:
        folder.start()
    for shard, record in zip(outdated, workers.map("packing", folder.write, outdated), strict=True):
        folder.records[shard.path.name] = record
    for split, shards in splits.items():
        listings = workers.map(f"indexing {split}", Shard.index_entries, shards)
        write_atomically(index_file(folder.path, split), _build_index(shards, listings))
    return folder.finish(splits)


def pack(data: str, out: Path, options: PackOptions) -> None:
    """Copy the data set at `data` into a few large tar files in the folder `out`.

    If `out` holds the output of an earlier call, only missing or outdated files are written.
    """
    shared = (field.name for field in fields(DataPaths) if hasattr(options, field.name))
    paths = DataPaths(data, **{name: getattr(options, name) for name in shared})
    index, log = paths.index(), Log(has_file=False)
    index.clear()
    # A pack that is brought up to date keeps its split.
    rule = (
        pack_info(read_pack_description(out)).split_rule
        if os.path.isfile(out / DESCRIPTION_FILE)
        else BY_GROUP
    )
    dataset = hash_dataset(split_dataset(paths, index, SplitPlan(rule)), index)
    workers = _ShardPool(options.workers or usable_cores(), log)
    log.notes(require_current_pack(paths, options.accept_changed_data, dataset.train))
    log.notes([*describe_groups(dataset), *dataset.notes])
    plan = partial(plan_shards, out=out, images=options.shard_images, encoding=options.stored_as)
    splits = plan(dataset.splits) | _plan_test_split(paths, index, dataset, plan, workers)
    _require_separate_folder(out, paths, [shards[0].source for shards in splits.values()])
    require_writable(out / DESCRIPTION_FILE, "OUT")
    shards = [shard for split_shards in splits.values() for shard in split_shards]
    # If the source is itself a pack, verify it: the new checksums would hide its damage.
    checksums = shard_checksums(dataset)
    if checksums:
        faults = workers.map("checksums", partial(verify_shard, checksums), list(checksums))
        fault = next(filter(None, faults), None)
        if fault:
            raise UsageError(fault)
    with _explaining_write_errors(out), ExitStack() as locks:
        folder = PackFolder(
            out, _pack_description(dataset, paths, options), shards, options.overwrite
        )
        begun = (out / DESCRIPTION_FILE).exists()
        if begun:
            locks.enter_context(folder.locked())
        outdated = _outdated_shards(folder, shards, workers)
        if options.raw and outdated:
            _require_disk_space(out, outdated, workers)
        if not begun:  # Only now, so that a refusal leaves nothing behind.
            locks.enter_context(folder.locked())
        mark_files_changed()
        total = _write_pack(folder, splits, outdated, workers)
    log.info(f"Packed {dataset.summary} ({dataset.layout}) into {out}: {_format_bytes(total)}.")
    if not options.original:
        log.info(
            f"Training images over {options.long_side} px were shrunk"
            f"{'' if options.raw else ' and encoded again'}, so small crops are softer than the "
            "originals'. To compare with papers, pass --original."
        )


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(
            OptionParser(PackOptions, "hvdarts pack", __doc__, positional="DATA OUT"), argv
        )
        paths = flags.pop("words")
        if len(paths) != 2:
            raise UsageError("Give the data and a new folder: hvdarts pack DATA OUT")
        if flags.get("raw") and "quality" in flags:
            raise UsageError("--quality is for JPEG, and --raw stores pixels. Drop one of them.")
        pack(paths[0], Path(paths[1]), PackOptions(**flags))

    return run_command(command)
