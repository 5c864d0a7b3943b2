"""Lists search.py's recipes (named presets of options), and the settings of their papers.

A recipe NAME may have variants: NAME-imagenet for ImageNet, and NAME-nb201 for NAS-Bench-201.
"""

from pathlib import Path

from hvdarts.config.papers import PaperSettings, SupersededRecipe

FOLDER = Path(__file__).parent
RECIPES = tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))
DEFAULT_RECIPE, INIT_RECIPE = "darts", "darts-pt"


def _cifar_paper(batch: int, lr: float) -> PaperSettings:
    """Return the settings of a paper that searched on CIFAR-10, on a single device."""
    return PaperSettings(batch, lr, batch, data="CIFAR-10")


_LIKE_DARTS = ("darts", "darts-v2", "beta-darts", "sdarts", "darts-minus", "rsps")
_BEFORE_DARTS_PT = ("darts-pt-supernet", "darts-pt-supernet-nb201")
_IN_NB201 = ("drnas-nb201", "gdas-nb201", "rsps-nb201")
PAPERS = {
    **dict.fromkeys((*_LIKE_DARTS, *_BEFORE_DARTS_PT, *_IN_NB201), _cifar_paper(64, 0.025)),
    "pc-darts": _cifar_paper(256, 0.1),
    "pc-darts-imagenet": PaperSettings(1024, 0.5, 128, warms_up_above=256),
    "msr-darts": _cifar_paper(128, 0.025),
    "drnas": _cifar_paper(64, 0.1),
    "drnas-imagenet": PaperSettings(512, 0.5, None, warms_up_above=256),
    "pdarts": _cifar_paper(96, 0.025),
    **dict.fromkeys(("darts-pt", "darts-pt-nb201"), _cifar_paper(64, 0.0025)),
    "gdas": _cifar_paper(256, 0.025),
    "fair-darts": _cifar_paper(128, 0.005),
}
SUPERSEDED: dict[tuple[str, int | None], SupersededRecipe] = {  # By recipe and `recipe_version`.
    ("pc-darts-imagenet", None): SupersededRecipe(
        {"color_jitter": (0.4, 0.4, 0.4, 0.2), "arch_grad_clip": 0.0}, warms_up_above=0
    ),
    ("drnas-imagenet", None): SupersededRecipe(
        {"arch_start_epoch": 0, "arch_grad_clip": 0.0}, warms_up_above=256
    ),
    ("naswot", None): SupersededRecipe(
        {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}, warms_up_above=0
    ),
}
# In NAS-Bench-201, these methods follow their authors only in a search with a `recipe_version`.
# A stored search that has none continues as it began.
REVISED_IN_NB201 = ("gdas", "rsps", "darts-pt")
