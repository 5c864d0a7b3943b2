"""Pack a data set into a few large files, for file systems that choke on many small ones.

    hvdarts pack /imagenet /scratch/imagenet-pack
    horovodrun -np 8 python train.py --data /scratch/imagenet-pack

Validation images keep their bytes. Training images are stored smaller unless you pass
--original. With --raw they are stored decoded, so that a few cores feed a GPU; that takes about
nine times the disk. If it is interrupted, the same command goes on where it stopped.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import save

from loaders.archives import RangeStore
from loaders.datasets import DataPaths, open_dataset
from loaders.layouts.pack import (
    DESCRIPTION,
    ENCODED_VERSION,
    RAW_VERSION,
    index_file,
    read_description,
)
from loaders.layouts.webdataset import list_shard
from loaders.source import Dataset, Names
from tools.pack_images import Encoding
from tools.pack_shards import Shard, plan_shards
from training.entry import parse_flags, run_command
from training.log import Log
from utils.errors import UsageError
from utils.files import remove_partial_files, require_writable, try_lock, write_atomically, writing
from utils.machine import usable_cores
from utils.options import Parser, option
from utils.parallel import forked_map

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    raw: bool = option(False, "Store the training images as decoded pixels.")
    original: bool = option(False, "Keep the training images whole: their bytes, or their pixels.")
    long_side: int = option(400, "Shrink larger training images to this.", least=32)
    quality: int = option(90, "JPEG quality of the shrunk images.", least=1, most=100)
    shard_images: int = option(10_000, "Images in each tar file.", least=1)
    workers: int | None = option(None, "Processes. Default: one for each core.", least=1)
    val_dir: str | None = option(None, "Class folders to validate on.", metavar="DIR")
    val_labels: str | None = option(None, "Labels for a flat validation folder.", metavar="FILE")
    val_fraction: float = option(0.1, "Held out when the data has no split.", above=0, below=1)

    @property
    def encoding(self) -> Encoding:
        if self.original:
            return Encoding(raw=self.raw)
        return Encoding(self.long_side, None if self.raw else self.quality, self.raw)


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e10 else f"{size / 1e6:,.1f} MB"


def _describe(dataset: Dataset, options: PackOptions) -> dict[str, Any]:
    return {
        "version": RAW_VERSION if options.raw else ENCODED_VERSION,
        "fingerprint": dataset.fingerprint,
        "classes": list(dataset.classes),
        "mirror": dataset.mirror,
        "raw": options.raw,
        "long_side": options.encoding.long_side,
        "quality": options.encoding.quality,
        "shard_images": options.shard_images,
    }


def _each(
    work: Callable[[Shard], T], shards: list[Shard], title: str, options: PackOptions, log: Log
) -> list[T]:
    results = []
    processes = min(options.workers or usable_cores(), len(shards))
    for result in forked_map(lambda n: work(shards[n]), range(len(shards)), processes):
        results.append(result)
        log.progress(title, len(results), len(shards), f"shard {len(results)} of {len(shards)}")
    log.close_bar()
    return results


def _require_room(out: Path, needed: int, log: Log) -> None:
    free = shutil.disk_usage(next(filter(Path.exists, (out, *out.absolute().parents)))).free
    figures = f"needs {_amount(needed)} of disk, and {_amount(free)} are free"
    if needed > free:
        raise UsageError(
            f"The raw pack in {out} {figures}. Free some space, choose another disk or a lower "
            "--long-side, or pack without --raw."
        )
    log.say(f"The raw pack {figures}.")


def _check_folder(out: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Returns the sizes of the shards that an earlier, finished packing recorded."""
    if not (out / DESCRIPTION).exists():
        if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise UsageError(f"{out} is not empty, and is no pack. Choose a new folder.")
        return {}
    earlier: dict[str, Any] = {"raw": False} | read_description(out)
    if differing := [key for key in description if earlier.get(key) != description[key]]:
        raise UsageError(
            f"{out} is a pack of other data or settings ({', '.join(differing)}). "
            "Choose a new folder."
        )
    return {
        name: size for shards in earlier.get("shards", {}).values() for name, size in shards.items()
    }


def _index(shards: list[Shard], spans: list[bytes]) -> bytes:
    source = shards[0].source
    names = Names.of(map(source.name, range(len(source))))
    arrays: dict[str, np.ndarray] = {
        "names": np.frombuffer(names.block, np.uint8),
        "labels": source.labels.astype(np.int32),
        "ranges": RangeStore.of([shard.path for shard in shards], spans).ranges,
    }
    return save(arrays)


def _pack_split(split: str, shards: list[Shard], options: PackOptions, log: Log) -> dict[str, int]:
    def finish(shard: Shard) -> bytes:
        if not shard.path.exists():
            shard.write()
        return list_shard(shard.path)[1]

    spans = _each(finish, shards, f"packing {split}", options, log)
    write_atomically(index_file(shards[0].path.parent, split), _index(shards, spans))
    return {shard.path.name: shard.path.stat().st_size for shard in shards}


def pack(data: str, out: Path, options: PackOptions) -> None:
    paths = DataPaths(data, None, options.val_dir, options.val_labels, options.val_fraction)
    if out.resolve().is_relative_to(Path(data).resolve()):
        raise UsageError(
            f"{out} lies inside {data}, and would become part of it. Choose a folder outside."
        )
    dataset, log = open_dataset(paths, paths.index()), Log(kept=False)
    description = _describe(dataset, options)
    splits = plan_shards(dataset, out, options.shard_images, options.encoding)
    require_writable(out / DESCRIPTION, "OUT")
    sizes = _check_folder(out, description)
    if options.raw:
        missing = [s for shards in splits.values() for s in shards if not s.path.exists()]
        _require_room(out, sum(_each(Shard.size, missing, "measuring", options, log)), log)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with (out / ".lock").open("ab") as lock:
            if try_lock(lock) is False:
                raise UsageError(f"Another hvdarts pack is writing {out}. Wait for it.")
            remove_partial_files(out)
            for path in out.glob("*.tar"):
                if path.stat().st_size != sizes.get(path.name, path.stat().st_size):
                    path.unlink()
            if not sizes:
                write_atomically(out / DESCRIPTION, json.dumps(description))
            shards = {split: _pack_split(split, own, options, log) for split, own in splits.items()}
            write_atomically(
                out / DESCRIPTION, json.dumps(description | {"shards": shards}, indent=1)
            )
    total = sum(size for sizes in shards.values() for size in sizes.values())
    log.say(f"Packed {dataset.summary} ({dataset.layout}) into {out}: {_amount(total)}.")
    if not options.original:
        log.say(
            f"Training images over {options.long_side} px were shrunk"
            f"{'' if options.raw else ' and encoded again'}, so small crops are softer than the "
            "originals'. To compare with papers, pass --original."
        )


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(Parser(PackOptions, "hvdarts pack", __doc__, words="DATA OUT"), argv)
        if len(words := flags.pop("words")) != 2:
            raise UsageError("Give the data and a new folder: hvdarts pack DATA OUT")
        if flags.get("raw") and "quality" in flags:
            raise UsageError("--quality is for JPEG, and --raw stores pixels. Drop one of them.")
        pack(words[0], Path(words[1]), PackOptions(**flags))

    return run_command(command)
