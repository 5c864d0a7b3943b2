"""The weights of khanrc/pt.darts, which is DARTS's CIFAR network under other names."""

import re
from pathlib import Path

from hvdarts.models.errors import ModelError
from hvdarts.models.files.weights import State

_EPSILON = 1e-5  # BatchNorm's.
_EDGE = re.compile(r"(cells\.\d+)\.dag\.(\d+)\.([01])\.0\.")
_NAMES = (
    (r"^aux_head\.net\.", "auxiliary_head.features."),
    (r"^aux_head\.", "auxiliary_head."),
    (r"(?<![^.])linear\.", "classifier."),
    (r"\.preproc([01])\.", r".preprocess\1."),
    (r"\.conv([12])\.", r".conv_\1."),
    # A separable convolution is two blocks of four layers there, and eight layers here.
    (r"\.net\.([01])\.net\.(\d)\.", lambda found: f".op.{4 * int(found[1]) + int(found[2])}."),
    (r"\.net\.", ".op."),
)


def _renamed(key: str) -> str:
    key = _EDGE.sub(lambda found: f"{found[1]}._ops.{2 * int(found[2]) + int(found[3])}.", key)
    for theirs, ours in _NAMES:
        key = re.sub(theirs, ours, key)
    return key


def _fold_pool(path: Path, state: State, edge: str) -> None:
    """Its BatchNorm after a pool has a scale and a shift. They go into our one's statistics."""
    names = ("weight", "bias", "running_mean", "running_var")
    if not all(f"{edge}.bn.{name}" in state for name in names):
        return
    scale, shift, mean, variance = (state.pop(f"{edge}.bn.{name}").double() for name in names)
    spread = (variance + _EPSILON).sqrt() / scale
    if not ((spread > 0) & (spread.square().float().isfinite())).all():
        raise ModelError(
            f"{path} holds a DARTS network of pt.darts, whose pool at {edge} has learnt a scale "
            "of zero or less, which ours cannot hold. Score it with pt.darts, or train its cell."
        )
    state[f"{edge}.op.1.running_mean"] = (mean - shift * spread).float()
    state[f"{edge}.op.1.running_var"] = (spread.square() - _EPSILON).float()
    if (count := state.pop(f"{edge}.bn.num_batches_tracked", None)) is not None:
        state[f"{edge}.op.1.num_batches_tracked"] = count


def from_pt_darts(path: Path, state: State) -> State:
    """Any other program's tensors come back as they are."""
    if not any(key.startswith("cells.0.preproc0.") for key in state):
        return state
    state = {_renamed(key): value for key, value in state.items()}
    for key in list(state):
        found = re.fullmatch(r"(cells\.\d+\._ops\.\d+)\.bn\.weight", key)
        if found and f"{found[1]}.conv_1.weight" not in state:
            _fold_pool(path, state, found[1])
    return state
