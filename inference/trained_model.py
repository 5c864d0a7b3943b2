"""Reading a trained network together with its class names and preprocessing."""

from dataclasses import dataclass, replace
from typing import Any

from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.models.files.loading import StoredNetwork, read_checkpoint
from hvdarts.models.timm_models import import_timm, with_scoring_size
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import format_value


@dataclass(frozen=True)
class TrainedModel:
    """A network read from a checkpoint or an exported file, with its classes and preprocessing.

    If the file lacks class names, the classes are numbered. If it lacks preprocessing settings, the
    usual ones for that type of network are assumed.
    """

    stored: StoredNetwork
    classes: list[str]  # Numbers, if the file does not name them.
    preprocessing: Preprocessing
    experiment: Experiment | None = None  # None for an export, or another program's file.

    @property
    def labels(self) -> list[str]:
        return self.stored.labels(self.classes)

    @property
    def notes(self) -> list[str]:
        """Messages for the user about the model's file, such as that it stores no preprocessing."""
        if "preprocessing" not in self.stored.provenance.guessed:
            return list(self.stored.notes)
        settings = self.preprocessing
        assumed = (
            f"The checkpoint records no preprocessing. Using --image-size {settings.image_size} "
            f"--mean {format_value(settings.mean)} --std {format_value(settings.std)}; pass those "
            "that it was trained with."
        )
        return [*self.stored.notes, assumed]

    def with_normalisation(self, **given: tuple[float, ...]) -> "TrainedModel":
        """Return a copy of this model whose image normalisation uses another mean or std.

        Pass `mean=` and `std=`, each with three values (RGB). An empty tuple means no change.
        """
        changes: dict[str, Any] = {name: values for name, values in given.items() if values}
        for name, values in changes.items():
            if len(values) != 3:
                raise UsageError(f"--{name} takes three numbers: red, green and blue.")
        provenance = self.stored.provenance
        if len(changes) == 2:  # The user gave both, so the preprocessing is no longer a guess.
            provenance = replace(
                provenance, guessed=tuple(set(provenance.guessed) - {"preprocessing"})
            )
        settings = replace(self.preprocessing, **changes)
        return replace(
            self, preprocessing=settings, stored=replace(self.stored, provenance=provenance)
        )

    def stored_option(self, name: str, default: Any) -> Any:
        """Return the value that the option `name` had when this network was trained.

        Returns `default` if the model's file stores no training options.
        """
        return getattr(self.experiment.options, name) if self.experiment else default

    def with_image_settings(self, image_size: int | None, exif: bool | None) -> "TrainedModel":
        """Return a copy of this model with another input size and EXIF-rotation setting.

        An argument that is None leaves its setting unchanged. Raises a ModelError if the network
        cannot take the size.
        """
        stored, settings = self.stored, self.preprocessing
        if image_size is not None:
            stored = stored.with_image_size(image_size)
        if image_size is not None and image_size != settings.image_size:
            settings = (
                with_scoring_size(settings, stored.spec.name, image_size)
                if settings.crop_pct
                else settings.with_image_size(image_size, stored.spec.network == "cifar")
            )
        settings = settings if exif is None else replace(settings, exif=exif)
        return replace(self, stored=stored, preprocessing=settings)


def read_trained_model(
    path: str,
    arch: str | None,
    operations: str | None = None,
    accept_changed_code: bool = False,
    takes: tuple[str, ...] = (),
    image_size: int | None = None,
    needs_classifier: bool = True,
) -> TrainedModel:
    """Read a network, its classes and its preprocessing from a checkpoint or an exported file.

    Another program's checkpoint may not store its genotype, so `arch` can name the genotype.
    `operations` is a Python file of user-defined operations. `takes` lists the export formats that
    the caller accepts, out of ".onnx" and ".pt2". `read_checkpoint` explains the other arguments.
    """
    stored = read_checkpoint(
        path, arch, operations, accept_changed_code, takes, image_size, needs_classifier
    )
    saved = Checkpoint.from_content(stored.content)
    classes, preprocessing = stored.classes_and_preprocessing()
    if preprocessing.needs_timm:
        import_timm()  # Even an ONNX export needs timm then, so say now if it is missing.
    return TrainedModel(stored, classes, preprocessing, saved.experiment if saved else None)
