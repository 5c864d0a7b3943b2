"""Checks a data set for `hvdarts check`: decodes every image, and finds damage and duplicates."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from hvdarts.config.options import DataOptions
from hvdarts.exchange.world import World
from hvdarts.loaders.files.decode import damage_reason, decode
from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.datasets import split_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.group_hold_out import describe_groups
from hvdarts.loaders.sets.groups import shares_group
from hvdarts.loaders.sets.layouts.pack import shard_checksums, verify_shard
from hvdarts.loaders.sets.scoring_splits import open_test
from hvdarts.loaders.sets.stale_packs import describe_staleness
from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.shared_data import data_paths, open_on_all_ranks, require_same_data
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.errors import join_first
from hvdarts.utils.parallel import forked_map

CHUNK = 256
MAX_CLASSES_SHOWN = 30


def _decode_chunk(source: ImageSource, start: int) -> tuple[int, list[int], dict[int, str]]:
    """Decode up to `CHUNK` images of `source` from index `start`, to find damage and duplicates.

    Return `start`, a list with a hash of each image's pixels (0 if damaged), and a dict from each
    damaged image's index to its error message.
    """
    hashes, damaged = [], {}
    for i in range(start, min(start + CHUNK, len(source))):
        try:
            # Hashing the pixels finds a copy that has another name or format.
            pixels = decode(source.read(i), exif=False).tobytes()
            hashes.append(int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True))
        except Exception as error:  # Decoders raise many kinds of error on bad bytes.
            hashes.append(0)
            damaged[i] = damage_reason(error)
    return start, hashes, damaged


def _check_shards(
    dataset: Dataset, world: World, processes: int, watchdog: Watchdog, log: Log
) -> int:
    """Verify the checksums of a data set's tar files, and return how many files are damaged.

    Only data made by `hvdarts pack` has checksums. Every machine checks all the files, since each
    machine may have its own copy.
    """
    checksums = shard_checksums(dataset)
    paths, faults = list(checksums or ())[world.local_rank :: world.local_size], []
    for fault in forked_map(partial(verify_shard, checksums or {}), paths, processes):
        faults.append(fault)
        watchdog.expect("checksums", slow=True)
        log.progress("checksums", len(faults), len(paths), f"{len(faults) / len(paths):.0%}")
    log.close_bar()
    ranks: dict[str, list[int]] = {}
    for rank, rank_faults in enumerate(world.gather(faults)):
        for fault in filter(None, rank_faults):
            ranks.setdefault(fault, []).append(rank)
    for fault, seen_by in ranks.items():
        where = f" (seen by rank {join_first(seen_by)})" if world.size > world.local_size else ""
        log.info(f"Damaged{where}: {fault}")
    if checksums == {}:
        log.warn("This pack has no checksums, so damage may go unseen. Rerun hvdarts pack.")
    elif checksums and not ranks:
        log.info(f"Checksums: all {len(checksums):,} shards match")
    return len(ranks)


def _open_test_split(
    dataset: Dataset, paths: DataPaths, world: World, log: Log
) -> dict[str, ImageSource]:
    """Return {"test": images} if the data has a readable test split, or else an empty dict."""
    if dataset.test_origin:
        try:
            return {"test": open_on_all_ranks(world, paths, open_test).source}
        except SharedError as error:
            log.warn(f"A run will get no test score. {error}")
    return {}


def _find_duplicates(
    splits: dict[str, ImageSource], hashes: dict[str, np.ndarray]
) -> Iterator[str]:
    """Yield a message for each image whose pixels also occur in another split."""
    for first, second in combinations(splits, 2):
        index_of_hash = {value: i for i, value in enumerate(hashes[second].tolist()) if value}
        for i, value in enumerate(hashes[first].tolist()):
            if value in index_of_hash:
                names = splits[first].name(i), splits[second].name(index_of_hash[value])
                yield f"In both splits: {first} {names[0]} is {second} {names[1]}"


def _find_shared_groups(splits: dict[str, ImageSource]) -> Iterator[str]:
    """Yield a message for each group, such as a patient, that has images in two splits."""
    for first, second in combinations(splits, 2):
        shared = splits[second].select(np.flatnonzero(shares_group(splits[second], splits[first])))
        if shared.groups is not None:
            for i in np.sort(np.unique(shared.groups, return_index=True)[1]).tolist():
                yield f"In both splits: the group of {second} {shared.name(i)} is in {first} too"


def check_data(
    options: DataOptions, world: World, machine: Machine, watchdog: Watchdog, log: Log
) -> int:
    """Decode every image of the data set, print what is wrong, and return the number of problems.

    All ranks must call this. They divide the images among themselves.
    """
    paths = data_paths(options)
    paths.index().clear()
    # A run would leave out or refuse copies.
    dataset = open_on_all_ranks(world, paths, split_dataset)
    require_same_data(world, paths, dataset, dataset.summary)
    log.info(f"Data: {dataset.summary} ({dataset.layout}), the same on every rank")
    log.notes([*describe_groups(dataset), *dataset.notes])
    train, val = (np.bincount(s.labels, minlength=len(s.classes)) for s in dataset.splits.values())
    log.info(
        f"Images per class: {train.min():,} to {train.max():,} in train, "
        f"{val.min():,} to {val.max():,} in val"
    )
    if len(dataset.classes) <= MAX_CLASSES_SHOWN:
        for name, in_train, in_val in zip(dataset.classes, train, val, strict=True):
            log.info(f"  {name}: {in_train:,} + {in_val:,}")

    processes = max(machine.threads, machine.loader_workers)
    hashes, problems = {}, _check_shards(dataset, world, processes, watchdog, log)
    stale = world.broadcast(
        describe_staleness(paths, *dataset.splits.values()) if world.is_main else None
    )
    if stale:
        log.info(f"The pack is out of date: {stale}.")
        problems += 1
    splits = dataset.splits | _open_test_split(dataset, paths, world, log)
    for split, source in splits.items():
        starts = range(0, len(source), CHUNK)[world.rank :: world.size]
        local_parts = []
        for part in forked_map(partial(_decode_chunk, source), starts, processes):
            local_parts.append(part)
            watchdog.expect("decoding", slow=True)
            log.progress(
                f"decoding {split}",
                len(local_parts),
                len(starts),
                f"{len(local_parts) / len(starts):.0%}",
            )
        log.close_bar()
        parts = sorted(part for rank_parts in world.gather(local_parts) for part in rank_parts)
        hashes[split] = np.array([value for _, values, _ in parts for value in values], np.int64)
        for i, reason in (item for _, _, damaged in parts for item in damaged.items()):
            log.info(f"Damaged: {split} image {source.name(i)}: {reason}")
            problems += 1
    duplicates = [*_find_duplicates(splits, hashes), *_find_shared_groups(splits)]
    log.notes(duplicates)
    if duplicates:
        log.info("Keep each image, and each group of related images, in one split.")
    return problems + len(duplicates)
