"""The exceptions that users see as a single message, and helpers that word such messages."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from types import ModuleType

# The packages of each extra. Advising `pip install hvdarts[extra]` instead would install a second
# copy of hvdarts into a checkout's environment.
EXTRAS = {
    "onnx": "onnx onnxruntime onnxscript",
    "parquet": "pyarrow",
    "wandb": "wandb",
}


class UsageError(Exception):
    """A problem that the user can fix. Its text names the file or flag, the cause and the fix."""


class RankLost(Exception):
    """Raised when a collective cannot finish, with Horovod's or torch.distributed's message."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" when something in `known` is close to `word`."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.8)
    return f" Did you mean {close[0]}?" if close else ""


def join_first(names: Iterable[object], limit: int = 5) -> str:
    """Join the first few names with commas, and say how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def printable(text: str) -> str:
    """Escape the control characters and undecodable bytes in `text`.

    Printing a single undecodable byte would stall horovodrun's output.
    """
    return re.sub(
        "[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


def _missing_extra(module: str, extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the package {module.partition('.')[0]}, which is not installed. "
        f"Add the extra {extra} with: pip install {EXTRAS[extra]}"
    )


def require_extra(package: str, purpose: str) -> None:
    """Raise a UsageError if an optional package is not installed, without importing the package."""
    # A plain folder of that name is found as a namespace package, which has no origin.
    if not getattr(importlib.util.find_spec(package), "origin", None):
        raise _missing_extra(package, package, purpose)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise a UsageError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise _missing_extra(module, extra, purpose) from None
