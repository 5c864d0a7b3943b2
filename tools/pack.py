"""Pack a data set into a few large files, for file systems that choke on many small ones.

    hvdarts pack /imagenet /scratch/imagenet-pack
    horovodrun -np 8 python train.py --data /scratch/imagenet-pack

Validation images keep their bytes. Training images are stored smaller unless you pass
--original. If it is interrupted, the same command goes on where it stopped.
"""

import io
import json
import tarfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import save

from loaders.archives import RangeStore
from loaders.datasets import DataPaths, open_dataset
from loaders.decode import ORIENTATION_TAG, exif_turn, finish, open_image
from loaders.layouts.pack import DESCRIPTION, PACK_VERSION, index_file, read_description
from loaders.layouts.webdataset import list_shard
from loaders.source import Dataset, Names, Source
from training.entry import parse_flags, run_command
from training.log import Log
from utils.errors import UsageError
from utils.files import remove_partial_files, replacing, try_lock, write_atomically, writing
from utils.machine import usable_cores
from utils.options import Parser, option
from utils.parallel import forked_map


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    original: bool = option(False, "Keep the bytes of the training images too.")
    long_side: int = option(400, "Shrink larger training images to this.", least=32)
    quality: int = option(90, "JPEG quality of the shrunk images.", least=1, most=100)
    shard_images: int = option(10_000, "Images in each tar file.", least=1)
    workers: int | None = option(None, "Processes. Default: one for each core.", least=1)
    val_dir: str | None = option(None, "Class folders to validate on.", metavar="DIR")
    val_labels: str | None = option(None, "Labels for a flat validation folder.", metavar="FILE")
    val_fraction: float = option(0.1, "Held out when the data has no split.", above=0, below=1)


def shrink(raw: bytes, long_side: int, quality: int) -> bytes:
    """A panorama stays longer, so that its short side keeps 256 px of every 400."""
    image = open_image(raw)
    scale = max(long_side / max(image.size), 0.64 * long_side / min(image.size))
    if scale >= 1:
        return raw
    size = (round(image.width * scale), round(image.height * scale))
    tags = Image.Exif()  # The tag travels unapplied: --exif is a choice of each run.
    if exif_turn(image) is not None:
        tags[ORIENTATION_TAG] = image.getexif()[ORIENTATION_TAG]
    output = io.BytesIO()
    smaller = finish(image, exif=False).resize(size, Image.Resampling.LANCZOS)
    smaller.save(output, "JPEG", quality=quality, exif=tags if tags else b"", comment=b"")
    return output.getvalue()


def _stored_bytes(source: Source, i: int, long_side: int | None, quality: int) -> bytes:
    payload = source.read(i)  # A file that cannot be read now must not be lost for good.
    if isinstance(payload, np.ndarray):
        output = io.BytesIO()
        Image.fromarray(payload).save(output, "PNG")
        return output.getvalue()
    try:
        return shrink(payload, long_side, quality) if long_side else payload
    except Exception:  # A damaged image stays so, and training names it as it would have.
        return payload


def _write_shard(dataset: Dataset, options: PackOptions, shard: tuple[str, int, Path]) -> bytes:
    """Returns the offsets and sizes of the shard's images."""
    split, start, path = shard
    source = dataset.splits[split]
    long_side = None if options.original or split == "val" else options.long_side
    if not path.exists():
        with replacing(path) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for i in range(start, min(start + options.shard_images, len(source))):
                raw = _stored_bytes(source, i, long_side, options.quality)
                kind = "png" if raw.startswith(b"\x89PNG") else "jpg"
                for suffix, content in ((kind, raw), ("cls", b"%d" % source.labels[i])):
                    member = tarfile.TarInfo(f"{i:09}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return list_shard(path)[1]


def _describe(dataset: Dataset, options: PackOptions) -> dict[str, Any]:
    return {
        "version": PACK_VERSION,
        "fingerprint": dataset.fingerprint,
        "classes": list(dataset.classes),
        "mirror": dataset.mirror,
        "long_side": None if options.original else options.long_side,
        "quality": None if options.original else options.quality,
        "shard_images": options.shard_images,
    }


def _check_folder(out: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Returns the sizes of the shards that an earlier, finished packing recorded."""
    if not (out / DESCRIPTION).exists():
        if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise UsageError(f"{out} is not empty, and is no pack. Choose a new folder.")
        return {}
    earlier = read_description(out)
    if differing := [key for key in description if earlier.get(key) != description[key]]:
        raise UsageError(
            f"{out} is a pack of other data or settings ({', '.join(differing)}). "
            "Choose a new folder."
        )
    return {
        name: size for shards in earlier.get("shards", {}).values() for name, size in shards.items()
    }


def _pack_split(
    dataset: Dataset, split: str, out: Path, options: PackOptions, log: Log
) -> dict[str, int]:
    source = dataset.splits[split]
    starts = range(0, len(source), options.shard_images)
    shards = [(split, start, out / f"{split}-{n:05}.tar") for n, start in enumerate(starts)]
    files, spans = [path for _, _, path in shards], []
    processes = min(options.workers or usable_cores(), len(shards))
    for block in forked_map(partial(_write_shard, dataset, options), shards, processes):
        spans.append(block)
        log.progress(
            f"packing {split}", len(spans), len(shards), f"shard {len(spans)} of {len(shards)}"
        )
    log.close_bar()
    names = Names.of(map(source.name, range(len(source))))
    arrays: dict[str, np.ndarray] = {
        "names": np.frombuffer(names.block, np.uint8),
        "labels": source.labels.astype(np.int32),
        "ranges": RangeStore.of(files, spans).ranges,
    }
    write_atomically(index_file(out, split), save(arrays))
    return {file.name: file.stat().st_size for file in files}


def pack(data: str, out: Path, options: PackOptions) -> None:
    paths = DataPaths(data, None, options.val_dir, options.val_labels, options.val_fraction)
    if out.resolve().is_relative_to(Path(data).resolve()):
        raise UsageError(
            f"{out} lies inside {data}, and would become part of it. Choose a folder outside."
        )
    dataset, log = open_dataset(paths, paths.index()), Log(kept=False)
    description = _describe(dataset, options)
    with writing(out):
        sizes = _check_folder(out, description)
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
            shards = {
                split: _pack_split(dataset, split, out, options, log) for split in dataset.splits
            }
            write_atomically(
                out / DESCRIPTION, json.dumps(description | {"shards": shards}, indent=1)
            )
    total = sum(size for sizes in shards.values() for size in sizes.values())
    log.say(f"Packed {dataset.summary} ({dataset.layout}) into {out}: {total / 1e6:,.1f} MB.")
    if not options.original:
        log.say(
            f"Training images over {options.long_side} px were shrunk and encoded again, so small "
            "crops are softer than the originals'. To compare with papers, pass --original."
        )


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(Parser(PackOptions, "hvdarts pack", __doc__, words="DATA OUT"), argv)
        if len(words := flags.pop("words")) != 2:
            raise UsageError("Give the data and a new folder: hvdarts pack DATA OUT")
        pack(words[0], Path(words[1]), PackOptions(**flags))

    return run_command(command)
