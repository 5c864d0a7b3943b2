"""Adapts a recipe to the user's options, so that each option means the same in every recipe."""

from hvdarts.config.options import SMALL_RECIPE
from hvdarts.config.request import Overrides

# Each per-worker option, and the global option that replaces it.
PER_WORKER = {"learning_rate": "peak_lr", "batches_per_allreduce": "global_batch_size"}
# For a recipe with one of these optimizers: the options that mean SGD unless --optimizer is given.
SGD_OPTIONS = {
    "adamw": {"peak_lr"},
    "muon": {"peak_lr", "learning_rate", "momentum", "nesterov", "weight_decay"},
}
# The values that a recipe takes with another optimizer than its own.
_WITH_OTHER_OPTIMIZER: dict[tuple[str, str], Overrides] = {
    ("finetune", "sgd"): {"peak_lr": 0.01, "freeze_batch_norm": "with-body"},
    ("finetune", "muon"): {"muon_lr": 0.002},
}


def _with_users_optimizer(recipe: Overrides, stated: Overrides) -> Overrides:
    """Return a recipe's values for the optimizer that the `stated` options name or imply."""
    usual = recipe.get("optimizer", "sgd")
    implies_sgd = stated.keys() & SGD_OPTIONS.get(usual, ()) and "muon_lr" not in stated
    optimizer: str = stated.get("optimizer") or ("sgd" if implies_sgd else usual)
    if usual == "sgd" or optimizer == usual:
        return recipe
    changes = _WITH_OTHER_OPTIMIZER.get((recipe["recipe"], optimizer), {})
    return recipe | {"optimizer": optimizer, "bias_lr": None} | changes


def _per_worker(recipe: Overrides, stated: Overrides) -> Overrides:
    """Return a recipe's values in the per-worker style, with the same learning rate per image."""
    global_batch = recipe["global_batch_size"]
    batch = stated.get("batch_size", recipe.get("batch_size", global_batch))
    others = {name: value for name, value in recipe.items() if name not in PER_WORKER.values()}
    return others | {"batch_size": batch, "learning_rate": recipe["peak_lr"] * batch / global_batch}


def adapt_recipe(recipe: Overrides, stated: Overrides) -> Overrides:
    """Return a `recipe`'s values, ready for the user's `stated` options to override them."""
    recipe = _with_users_optimizer(recipe, stated)
    if recipe["recipe"] != SMALL_RECIPE:
        return recipe
    # One command must work on a set of any size, so `small` takes whatever msr-darts takes.
    if stated.get("momentum") == 0:
        recipe = recipe | {"nesterov": False}
    if stated.keys() & {"batch_size", *PER_WORKER} and "global_batch_size" not in stated:
        return _per_worker(recipe, stated)
    return recipe
