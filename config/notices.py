"""Where flags pasted from another script mean something else here, and the flags that don't."""

from hvdarts.config.options import Options, Resolved
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Request

MSR_SCRIPT_EPOCHS = 290


def _batch_and_rate(request: Request, options: Resolved) -> list[str]:
    flags, recipe = request.flags, read_recipe(options.recipe, request.asks)
    batch, rate = options.batch_size, request.stated.learning_rate or options.peak_lr
    named = {"batch_size", "learning_rate"} & flags.keys()
    if (
        options.recipe not in request.asks.papers
        or not named
        or "global_batch_size" in request.given
    ):
        return []
    if (batch, rate) == (recipe.get("batch_size"), recipe.get("learning_rate")):
        return []
    alike = [
        f"--recipe {name}"
        for name, paper in request.asks.papers.items()
        if (paper.global_batch, paper.peak_lr) == (batch, rate) and name != options.recipe
    ]
    if (batch, rate) == (options.global_batch_size, options.peak_lr):
        return [f"This batch and rate are those of {' and '.join(alike)}."] if alike else []
    return [
        f"Here --batch-size is one worker's pass, so the global batch is "
        f"{options.global_batch_size:,} at a peak rate of {options.peak_lr:g}. In the scripts of "
        "DARTS, P-DARTS and PC-DARTS, batch and rate are global. For that, pass instead: "
        f"--global-batch-size {batch} --peak-lr {rate:g}"
        + (f", or for the paper's whole run, {' or '.join(alike)}" if alike else "")
    ]


def notices(request: Request, options: Resolved, recipe_of_cell: str | None = None) -> list[str]:
    """For a new run. `recipe_of_cell` is that of the paper which its cell comes from."""
    flags, found = request.flags, _batch_and_rate(request, options)
    if options.recipe != request.recipe:
        found.append(
            f"For this data and these flags, --recipe {request.recipe} is {options.recipe}."
        )
    if not isinstance(options, Options) or options.recipe != "msr-darts":
        return found
    if "recipe" not in request.given:
        if recipe_of_cell not in (None, options.recipe):
            found.append(
                f"{options.arch} is trained by the default recipe, msr-darts. Its own paper's is "
                f"--recipe {recipe_of_cell}."
            )
        example = read_recipe("horovod")
        alike = any(flags.get(name) == example[name] for name in ("learning_rate", "weight_decay"))
        if alike or options.arch == example["arch"] or {"train_dir", "val_dir"} <= flags.keys():
            found.append(
                "For the network and schedule of Horovod's example, pass --recipe horovod."
            )
    if flags.get("epochs") == MSR_SCRIPT_EPOCHS or {"epochs", "warmup_epochs"} <= flags.keys():
        warmup = flags.get("warmup_epochs", read_recipe(options.recipe)["warmup_epochs"])
        if warmup and warmup % 1 == 0:
            found.append(
                "Here --epochs includes the warm-up, which MSR-DARTS's script adds to it. For "
                f"that, pass --epochs {options.epochs + warmup:g} --warmup-epochs {warmup:g}."
            )
    return found
