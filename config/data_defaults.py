"""Chooses the recipe of a new training run, and its batch size and length, from the data's size."""

from dataclasses import replace
from typing import NamedTuple

from hvdarts.config.adapting import PER_WORKER
from hvdarts.config.options import SMALL_RECIPE, TrainOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.config.resolve import DataTraits

SMALL_SET_IMAGES = 100_000  # A set with fewer training images is small.
MIN_WORKER_BATCH = 8  # BatchNorm's statistics are poor on fewer images.
LR_PER_IMAGE = 0.05 / 32  # SGD's peak learning rate grows with the batch.
# A short run underfits, so small images are shifted by fewer pixels in it.
EPOCHS_PER_PIXEL_OF_PADDING = 10


class _Sizes(NamedTuple):
    below_images: int
    batch: int
    epochs: int


_SIZES = (_Sizes(10_000, 32, 100), _Sizes(40_000, 64, 80), _Sizes(SMALL_SET_IMAGES, 128, 60))
_SHARE_OF_EPOCHS = {SMALL_RECIPE: 1.0, "fast": 0.5}  # The recipes that take those sizes.


def recipe_follows_data(request: RunRequest) -> bool:
    """Return whether the data decides the recipe, because nothing in `request` does."""
    stated, is_training = request.user_values, request.options_type is TrainOptions
    is_default = is_training and request.recipe == TrainOptions.default_recipe
    return is_default and "recipe" not in stated and stated.get("recipe_version") != 1


def default_recipe_for(traits: DataTraits) -> str:
    """Return the recipe for a run that names none. Any part of ImageNet counts as a large set."""
    is_imagenet = traits.is_imagenet and traits.all_classes == 1000
    is_small = traits.images < SMALL_SET_IMAGES and not is_imagenet
    return SMALL_RECIPE if is_small else TrainOptions.default_recipe


def _from_scratch_sizes(request: RunRequest, images: int, workers: int) -> Overrides:
    """Return the batch, learning rate, length and padding of the recipe small or fast."""
    sizes = next((sizes for sizes in _SIZES if images < sizes.below_images), None)
    if sizes is None:
        return {}
    recipe, stated = read_recipe(request.recipe), request.user_values
    batch = min(max(sizes.batch, MIN_WORKER_BATCH * workers), images)
    epochs = round(sizes.epochs * _SHARE_OF_EPOCHS[request.recipe])
    suited = {
        "global_batch_size": batch,
        "peak_lr": LR_PER_IMAGE * batch,
        "epochs": epochs,
        "warmup_epochs": recipe["warmup_epochs"] * epochs / recipe["epochs"],
        "pad": min(stated.get("epochs", epochs) // EPOCHS_PER_PIXEL_OF_PADDING, TrainOptions.pad),
    }
    if request.recipe == SMALL_RECIPE and stated.keys() & PER_WORKER.keys():
        suited["batch_size"] = max(batch // workers, 2)  # One worker's share of the batch.
    return suited


def _finetuning_sizes(request: RunRequest, images: int) -> Overrides:
    """Return a smaller batch for a set that does not fill one batch of the recipe finetune."""
    is_tiny = images < read_recipe(request.recipe)["global_batch_size"]
    has_batch = "global_batch_size" in request.user_values
    return {"global_batch_size": images} if is_tiny and not has_batch else {}


def with_data_defaults(request: RunRequest, traits: DataTraits, workers: int) -> RunRequest:
    """Return a new run's `request`, with the recipe and the sizes that suit its data.

    The sizes go into `inherited`, which a checkpoint stores, so flags override them and a resumed
    run keeps them.
    """
    # A new run with --resume continues another program's, which followed a paper.
    if recipe_follows_data(request) and request.resume_from is None:
        request = replace(request, recipe=default_recipe_for(traits))
    suited: Overrides = {}
    if request.user_values.get("recipe_version") == 1 and request.recipe != SMALL_RECIPE:
        # Recorded, to tell this run from one that began when version 1 was the default.
        suited = {"recipe_version": None}
    elif request.recipe in _SHARE_OF_EPOCHS:
        suited = _from_scratch_sizes(request, traits.images, workers)
    elif request.recipe == TrainOptions.init_recipe:
        suited = _finetuning_sizes(request, traits.images)
    return replace(request, inherited=suited | request.inherited)
