"""Rank 0 settles what this run is, from the request, the data and what an earlier job left."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loaders.settings import Augmentation, Preprocessing
from loaders.source import Dataset
from models.arch import Arch, resolve_arch
from models.spec import NetworkSpec
from models.storage import is_ours, read_file
from training.checkpoints import Recovered, recover
from training.data import summary, traits_of
from training.options import Options
from training.request import Request
from training.resolve import resolve
from training.resuming import describe_start, other_settings, resumed_options
from training.run_folder import RunFolder
from utils.errors import UsageError


@dataclass(frozen=True)
class Experiment:
    """Rank 0 broadcasts this, so no other rank needs to see the run folder."""

    options: Options
    spec: NetworkSpec
    preprocessing: Preprocessing
    first_start: dict[str, Any]
    saved: dict[str, Any] | None = None
    saved_path: Path | None = None
    damaged: list[Path] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    @property
    def augmentation(self) -> Augmentation:
        options = self.options
        return Augmentation(
            seed=options.seed,
            pad=options.pad if options.network == "cifar" else None,
            crop_scale=options.crop_scale,
            flip=bool(options.flip),
            jitter=options.color_jitter,
            cutout=options.cutout,
        )


def network_spec(options: Options, arch: Arch, classes: int) -> NetworkSpec:
    assert options.network and options.image_size
    return NetworkSpec(
        name=arch.name,
        cells=arch.cells,
        classes=classes,
        network=options.network,
        init_channels=options.init_channels,
        layers=options.layers,
        auxiliary=options.auxiliary and arch.cells is not None,
        variant=options.variant,
        image_size=options.image_size,
    )


def preprocessing_for(options: Options) -> Preprocessing:
    assert options.image_size
    return Preprocessing(
        image_size=options.image_size,
        resize=Preprocessing.resize_for(options.image_size, options.network == "cifar"),
        mean=options.mean,
        std=options.std,
    )


def choose_folder(request: Request) -> Path:
    stated, source = request.stated, request.resume_from
    if stated.save:
        return Path(stated.save)
    if source:
        folder = Path(source) if os.path.isdir(source) else Path(source).parent
        if os.path.isdir(source) and (folder / "config.toml").exists():
            return folder
    return Path("runs", f"{resolve_arch(stated.arch).name}-{request.recipe}-seed{stated.seed}")


def _earlier_work(request: Request, folder: RunFolder) -> Recovered:
    """The run folder's own checkpoint comes first, so that one command serves every restart."""
    folder.lock_if_used()
    found, source = recover(folder.path, request.stated.checkpoint_format), request.resume_from
    if found.content is None and source:
        path = Path(source)
        found = (
            replace(recover(path), damaged=[])
            if path.is_dir()
            else Recovered(path, read_file(path))
        )
    if found.content is None and source is not None:
        raise UsageError(
            f"There is no checkpoint to resume in {source or folder.path}. Name the run with "
            "--resume-dir, or leave out --resume to start one."
        )
    if found.content is not None and not is_ours(found.content):
        raise UsageError(f"{found.path} was not written by hvdarts.")
    return found


def settle(request: Request, dataset: Dataset, folder: RunFolder, workers: int) -> Experiment:
    found, traits = _earlier_work(request, folder), traits_of(dataset)
    if found.content is None:
        arch = resolve_arch(request.stated.arch)
        options = replace(resolve(request, workers, traits), arch=arch.text())
        spec = network_spec(options, arch, len(dataset.classes))
        start = describe_start(request, workers)
        return Experiment(options, spec, preprocessing_for(options), start, notes=arch.notes)

    assert found.path
    saved, where = found.content, str(found.path.parent)
    options = resumed_options(request, saved, workers, traits, where)
    spec = NetworkSpec.from_dict(saved["network"])
    if request.resume_from is None or "arch" in request.given:
        arch = resolve_arch(request.stated.arch)
        if (arch.cells or arch.name) != (spec.cells or spec.name):
            wired = ", wired differently" * (arch.name == spec.name)
            raise other_settings(where, f"--arch ({spec.name} there, {arch.name} here{wired})")
    if saved["data"]["fingerprint"] != dataset.fingerprint:
        raise other_settings(
            where,
            f"--data has other file names or labels ({saved['data']['summary']} there, "
            f"{summary(dataset)} here)",
        )
    preprocessing = Preprocessing(**saved["preprocessing"])
    return Experiment(
        options, spec, preprocessing, saved["first_start"], saved, found.path, found.damaged
    )
