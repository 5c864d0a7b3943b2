"""Converts state dicts saved by khanrc/pt.darts, a DARTS reimplementation, for use in hvdarts."""

import re
from pathlib import Path

from hvdarts.models.errors import ModelError
from hvdarts.models.files.weights import StateDict

_EPSILON = 1e-5  # BatchNorm's default.
_EDGE = re.compile(r"(cells\.\d+)\.dag\.(\d+)\.([01])\.0\.")
_KEY_RENAMES = (
    (r"^aux_head\.net\.", "auxiliary_head.features."),
    (r"^aux_head\.", "auxiliary_head."),
    (r"(?<![^.])linear\.", "classifier."),
    (r"\.preproc([01])\.", r".preprocess\1."),
    (r"\.conv([12])\.", r".conv_\1."),
    # A separable convolution is two blocks of four layers in pt.darts, and eight layers in hvdarts.
    (r"\.net\.([01])\.net\.(\d)\.", lambda match: f".op.{4 * int(match[1]) + int(match[2])}."),
    (r"\.net\.", ".op."),
)


def _convert_key(key: str) -> str:
    """Translate a state-dict key of khanrc/pt.darts, a DARTS reimplementation, to hvdarts's key."""
    key = _EDGE.sub(lambda match: f"{match[1]}._ops.{2 * int(match[2]) + int(match[3])}.", key)
    for pattern, replacement in _KEY_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _fold_pool(path: Path, state: StateDict, edge: str) -> None:
    """Convert the affine BatchNorm after a pool to an equivalent non-affine BatchNorm, in place.

    `state` is a khanrc/pt.darts state dict, and `edge` is the prefix of the pooling edge's keys.
    """
    names = ("weight", "bias", "running_mean", "running_var")
    if not all(f"{edge}.bn.{name}" in state for name in names):
        return
    # hvdarts's BatchNorm after a pool has no weight or bias. Folding them into the running
    # statistics gives the same output in evaluation mode.
    scale, shift, mean, variance = (state.pop(f"{edge}.bn.{name}").double() for name in names)
    std = (variance + _EPSILON).sqrt() / scale
    if not ((std > 0) & (std.square().float().isfinite())).all():
        raise ModelError(
            f"{path} holds a DARTS network of pt.darts, whose pool at {edge} has learnt a scale "
            "of zero or less, which hvdarts cannot represent. Score it with pt.darts, or train its "
            "cell."
        )
    state[f"{edge}.op.1.running_mean"] = (mean - shift * std).float()
    state[f"{edge}.op.1.running_var"] = (std.square() - _EPSILON).float()
    count = state.pop(f"{edge}.bn.num_batches_tracked", None)
    if count is not None:
        state[f"{edge}.op.1.num_batches_tracked"] = count


def from_pt_darts(path: Path, state: StateDict) -> StateDict:
    """Return a state dict saved by khanrc/pt.darts with its keys renamed to those of hvdarts.

    A state dict from any other program is returned unchanged.
    """
    if not any(key.startswith("cells.0.preproc0.") for key in state):
        return state
    state = {_convert_key(key): value for key, value in state.items()}
    for key in list(state):
        match = re.fullmatch(r"(cells\.\d+\._ops\.\d+)\.bn\.weight", key)
        if match and f"{match[1]}.conv_1.weight" not in state:
            _fold_pool(path, state, match[1])
    return state
