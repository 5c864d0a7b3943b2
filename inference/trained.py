"""A checkpoint together with its class names and preprocessing, stored or conventional."""

from dataclasses import dataclass, replace
from typing import Any

from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.models.files.loading import Stored, read_checkpoint
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import shown


@dataclass(frozen=True)
class Trained:
    stored: Stored
    classes: list[str]  # Numbers, if the file does not name them.
    preprocessing: Preprocessing
    experiment: Experiment | None = None  # None for an export, or another program's file.

    @property
    def labels(self) -> list[str]:
        return self.stored.labels(self.classes)

    @property
    def notes(self) -> list[str]:
        """What had to be assumed about another program's file."""
        settings = self.preprocessing
        assumed = (
            f"The checkpoint records no preprocessing. Using --image-size {settings.image_size} "
            f"--mean {shown(settings.mean)} --std {shown(settings.std)}; pass those that it was "
            "trained with."
        )
        return [
            *self.stored.notes,
            *[assumed] * ("preprocessing" in self.stored.provenance.guessed),
        ]

    def normalised(self, **given: tuple[float, ...]) -> "Trained":
        """With another `mean` or `std`, where they are not empty."""
        changes: dict[str, Any] = {name: values for name, values in given.items() if values}
        for name, values in changes.items():
            if len(values) != 3:
                raise UsageError(f"--{name} takes three numbers: red, green and blue.")
        known = self.stored.provenance
        if len(changes) == 2:
            known = replace(known, guessed=tuple(set(known.guessed) - {"preprocessing"}))
        settings = replace(self.preprocessing, **changes)
        return replace(self, preprocessing=settings, stored=replace(self.stored, provenance=known))

    def stored_option(self, name: str, default: Any) -> Any:
        return getattr(self.experiment.options, name) if self.experiment else default

    def changed(self, image_size: int | None, exif: bool | None) -> "Trained":
        settings = self.preprocessing
        if image_size is not None and image_size != settings.image_size:
            settings = settings.at_size(image_size, self.stored.spec.network == "cifar")
        return replace(
            self, preprocessing=settings if exif is None else replace(settings, exif=exif)
        )


def read_trained(
    path: str,
    arch: str | None,
    operations: str | None = None,
    accept_changed_code: bool = False,
    takes: tuple[str, ...] = (),
) -> Trained:
    """As `read_checkpoint`."""
    stored = read_checkpoint(path, arch, operations, accept_changed_code, takes)
    saved = Checkpoint.read(stored.content)
    return Trained(stored, *stored.description(), saved.experiment if saved else None)
