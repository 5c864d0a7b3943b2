"""The part of `hvdarts check` that decodes every image."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from hvdarts.config.options import DataOptions
from hvdarts.exchange.world import World
from hvdarts.loaders.files.decode import damage, decode
from hvdarts.loaders.files.source import Dataset, Source
from hvdarts.loaders.sets.datasets import divide
from hvdarts.loaders.sets.finding import DataPaths
from hvdarts.loaders.sets.layouts.pack import shard_checksums, shard_fault
from hvdarts.loaders.sets.scored import open_test
from hvdarts.loaders.sets.stale import staleness
from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.shared_data import data_paths, open_everywhere, require_same
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.errors import some
from hvdarts.utils.parallel import forked_map

CHUNK = 256
MOST_CLASSES_SHOWN = 30


def _inspect(source: Source, start: int) -> tuple[int, list[int], dict[int, str]]:
    """A hash of each image's pixels, so that a copy under another name or format is found."""
    hashes, damaged = [], {}
    for i in range(start, min(start + CHUNK, len(source))):
        try:
            pixels = decode(source.read(i), exif=False).tobytes()
            hashes.append(int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True))
        except Exception as error:  # Decoders raise many kinds of error on bad bytes.
            hashes.append(0)
            damaged[i] = damage(error)
    return start, hashes, damaged


def _check_shards(
    dataset: Dataset, world: World, processes: int, watchdog: Watchdog, log: Log
) -> int:
    """Every machine reads all of a pack, since each may have a copy of its own."""
    checksums = shard_checksums(dataset)
    paths, faults = list(checksums or ())[world.local_rank :: world.local_size], []
    for fault in forked_map(partial(shard_fault, checksums or {}), paths, processes):
        faults.append(fault)
        watchdog.expect("checksums", slow=True)
        log.progress("checksums", len(faults), len(paths), f"{len(faults) / len(paths):.0%}")
    log.close_bar()
    ranks: dict[str, list[int]] = {}
    for rank, found in enumerate(world.gather(faults)):
        for fault in filter(None, found):
            ranks.setdefault(fault, []).append(rank)
    for fault, own in ranks.items():
        where = f" (seen by rank {some(own)})" if world.size > world.local_size else ""
        log.say(f"Damaged{where}: {fault}")
    if checksums == {}:
        log.warn("This pack has no checksums, so damage may go unseen. Rerun hvdarts pack.")
    elif checksums and not ranks:
        log.say(f"Checksums: all {len(checksums):,} shards match")
    return len(ranks)


def _test_split(dataset: Dataset, paths: DataPaths, world: World, log: Log) -> dict[str, Source]:
    if dataset.test_origin:
        try:
            return {"test": open_everywhere(world, paths, open_test).source}
        except SharedError as error:
            log.warn(f"A run will get no test score. {error}")
    return {}


def _twins(splits: dict[str, Source], hashes: dict[str, np.ndarray]) -> Iterator[str]:
    for first, second in combinations(splits, 2):
        places = {value: i for i, value in enumerate(hashes[second].tolist()) if value}
        for i, value in enumerate(hashes[first].tolist()):
            if value in places:
                names = splits[first].name(i), splits[second].name(places[value])
                yield f"In both splits: {first} {names[0]} is {second} {names[1]}"


def check_data(
    options: DataOptions, world: World, machine: Machine, watchdog: Watchdog, log: Log
) -> int:
    """Report on the data, and return the number of problems."""
    paths = data_paths(options)
    paths.index().forget()
    dataset = open_everywhere(world, paths, divide)  # A run would leave out or refuse copies.
    require_same(world, paths, dataset, dataset.summary)
    log.say(f"Data: {dataset.summary} ({dataset.layout}), the same on every rank")
    log.notes(dataset.notes)
    train, val = (np.bincount(s.labels, minlength=len(s.classes)) for s in dataset.splits.values())
    log.say(
        f"Images per class: {train.min():,} to {train.max():,} in train, "
        f"{val.min():,} to {val.max():,} in val"
    )
    if len(dataset.classes) <= MOST_CLASSES_SHOWN:
        for name, in_train, in_val in zip(dataset.classes, train, val, strict=True):
            log.say(f"  {name}: {in_train:,} + {in_val:,}")

    processes = max(machine.threads, machine.loader_workers)
    hashes, problems = {}, _check_shards(dataset, world, processes, watchdog, log)
    if world.broadcast(stale := staleness(dataset) if world.leads else None):
        log.say(f"The pack is out of date: {stale}.")
        problems += 1
    splits = dataset.splits | _test_split(dataset, paths, world, log)
    for split, source in splits.items():
        starts = range(0, len(source), CHUNK)[world.rank :: world.size]
        own = []
        for part in forked_map(partial(_inspect, source), starts, processes):
            own.append(part)
            watchdog.expect("decoding", slow=True)
            log.progress(
                f"decoding {split}", len(own), len(starts), f"{len(own) / len(starts):.0%}"
            )
        log.close_bar()
        parts = sorted(part for found in world.gather(own) for part in found)
        hashes[split] = np.array([value for _, values, _ in parts for value in values], np.int64)
        for i, why in (item for _, _, damaged in parts for item in damaged.items()):
            log.say(f"Damaged: {split} image {source.name(i)}: {why}")
            problems += 1
    log.notes(twins := list(_twins(splits, hashes)))
    return problems + len(twins)
