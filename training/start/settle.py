"""Rank 0 settles what this run is, from the request, the data and what an earlier job left."""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from config.options import Options
from config.request import Request
from config.resolve import resolve
from config.resuming import describe_start, other_settings, resumed_options, stored_options
from exchange.rules import check_resume, require_workers
from inference.trained import read_trained
from loaders.settings import Augmentation, Preprocessing
from loaders.source import Dataset
from models.arch import Arch, resolve_arch
from models.build import build_network
from models.cost import widest_within
from models.loading import read_checkpoint
from models.recognition import first_misfit
from models.spec import NetworkSpec
from models.storage import is_ours, read_file
from runfolder.folder import RunFolder
from runfolder.rotation import LATEST, Recovered, recover
from runtime.shared_data import traits_of
from training.exchanging import check_exchange
from training.start.finetuned import inherited_options, kept_weights
from training.start.foreign import as_resumable, network_layer, require_fit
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
    initial: dict[str, Tensor] = field(default_factory=dict)  # Weights to fine-tune from.
    notes: tuple[str, ...] = ()
    flags: frozenset[str] = frozenset()  # The options that the command itself sets.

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
        exif=bool(options.exif),
    )


def _own_run_folder(source: Path) -> Path | None:
    folder = source.parent if source.name == LATEST else source
    return folder if (folder / "config.toml").exists() and (folder / ".lock").exists() else None


def choose_folder(request: Request) -> Path:
    stated = request.stated
    if stated.save:
        return Path(stated.save)
    if source := request.resume_from:
        path = Path(source).resolve()
        # Any other file is continued in a folder of its own, which the same command finds again.
        mark = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        name = path.name if path.is_dir() else path.parent.name
        return _own_run_folder(Path(source)) or Path("runs", f"{name}-continued-{mark}")
    if stated.init_from and "arch" not in request.given:
        cell = read_checkpoint(stated.init_from).spec.name
    else:
        cell = resolve_arch(stated.arch).name
    return Path(
        "runs", f"{re.sub(r'[^0-9A-Za-z_-]', '_', cell)}-{request.recipe}-seed{stated.seed}"
    )


def _earlier_work(request: Request, folder: RunFolder) -> Recovered:
    """The run folder's own checkpoint comes first, so that one command serves every restart."""
    folder.lock_if_used()
    found, source = recover(folder.path, request.stated.checkpoint_format), request.resume_from
    if found.content is not None and not is_ours(found.content):
        raise UsageError(
            f"{found.path} was written by another program and would be overwritten. To continue "
            f"it, pass --resume-dir {folder.path} and another --save."
        )
    if found.content is None and source:
        path = Path(source)
        if path.is_dir():
            # Horovod's example names its files like this.
            found = replace(recover(path, "{exp}/checkpoint-{epoch}.pth.tar"), damaged=[])
        else:
            found = Recovered(path, read_file(path))
        if found.path and found.path.parent.resolve() == folder.path.resolve():
            raise UsageError(f"--save {folder.path} is the old run's own folder. Choose a new one.")
    if found.content is None and source is not None:
        raise UsageError(
            f"There is no checkpoint to resume in {source or folder.path}. Name the run with "
            "--resume-dir, or leave out --resume to start one."
        )
    return found


def fresh_experiment(request: Request, dataset: Dataset, workers: int) -> Experiment:
    stated, classes = request.stated, len(dataset.classes)
    arch = resolve_arch(stated.arch)
    if stated.max_mult_adds:
        if "init_channels" in request.flags or "init_channels" in request.inherited:
            raise UsageError(
                "--max-mult-adds picks the width, but that is already set. Leave one out."
            )
        spec = network_spec(resolve(request, workers, traits_of(dataset)), arch, classes)
        width = widest_within(spec, stated.max_mult_adds)
        request = replace(request, inherited=request.inherited | {"init_channels": width})
    options = replace(resolve(request, workers, traits_of(dataset)), arch=arch.text())
    spec, start = network_spec(options, arch, classes), describe_start(request, workers)
    return Experiment(options, spec, preprocessing_for(options), start, notes=arch.notes)


def _fine_tuned(request: Request, dataset: Dataset, workers: int) -> Experiment:
    path = str(request.stated.init_from)
    trained = read_trained(path, request.given.get("arch"))
    experiment = fresh_experiment(
        replace(request, inherited=inherited_options(trained)), dataset, workers
    )
    network = build_network(experiment.spec)
    initial, note = kept_weights(trained, network, list(dataset.classes), path)
    return replace(experiment, initial=initial, notes=(*experiment.notes, note))


def _continued(request: Request, dataset: Dataset, workers: int, path: Path) -> Experiment:
    stored = read_checkpoint(path, request.given.get("arch"))
    require_fit(path, stored, request, len(dataset.classes))
    experiment = fresh_experiment(
        replace(request, inherited=network_layer(stored.spec)), dataset, workers
    )
    if misfit := first_misfit(experiment.spec, stored.state):
        raise UsageError(f"{path} does not fit these flags: {misfit}. Leave out --variant.")
    saved = as_resumable(path, stored, experiment.options, len(dataset.train))
    return replace(experiment, saved=saved, saved_path=path)


def _resumed(request: Request, dataset: Dataset, workers: int, found: Recovered) -> Experiment:
    assert found.path and found.content
    saved, where = found.content, str(found.path.parent)
    request = replace(request, inherited=saved["first_start"]["inherited"])
    options = resumed_options(request, saved, workers, traits_of(dataset), where)
    spec = NetworkSpec.from_dict(saved["network"])
    if request.resume_from is None or "arch" in request.given:
        arch = resolve_arch(request.stated.arch)
        if not arch.builds(spec):
            wired = ", wired differently" * (arch.name == spec.name)
            raise other_settings(where, f"--arch ({spec.name} there, {arch.name} here{wired})")
    if saved["data"]["fingerprint"] != dataset.fingerprint:
        raise other_settings(
            where,
            f"--data has other file names or labels ({saved['data']['summary']} there, "
            f"{dataset.summary} here)",
        )
    preprocessing = Preprocessing(**saved["preprocessing"])
    insists = request.resume_from is not None
    notes = tuple(check_resume(stored_options(saved), options, workers, saved["exchange"], insists))
    start = saved["first_start"]
    return Experiment(
        options, spec, preprocessing, start, saved, found.path, found.damaged, notes=notes
    )


def settle(request: Request, dataset: Dataset, folder: RunFolder, ranks: int) -> Experiment:
    if dataset.needs_pack:
        data = str(request.stated.data)
        raise UsageError(
            f"{data} can only be read in order, and training shuffles. Pack it once, then train "
            f"on the pack: {shlex.join(['hvdarts', 'pack', data, data.rstrip('/') + '-pack'])}"
        )
    found, method = _earlier_work(request, folder), request.stated
    own = found.content if found.content and is_ours(found.content) else {}
    if "progress" in own and request.resume_from is not None and "exchange" not in request.given:
        method = stored_options(own)
    workers = require_workers(method, ranks)
    if found.path is None:
        begin = _fine_tuned if request.stated.init_from else fresh_experiment
        experiment = begin(request, dataset, workers)
    elif "progress" in own:
        experiment = _resumed(request, dataset, workers, found)
    else:
        experiment = _continued(request, dataset, workers, found.path)
    check_exchange(experiment.options, request, workers)
    return replace(experiment, flags=frozenset(request.flags))
