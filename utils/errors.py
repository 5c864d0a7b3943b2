"""The error that users see as one message, and helpers to word it."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from types import ModuleType

# Naming the packages spares a checkout's environment a second copy of hvdarts.
EXTRAS = {
    "onnx": "onnx onnxruntime onnxscript",
    "parquet": "pyarrow",
    "wandb": "wandb",
}


class UsageError(Exception):
    """A problem that the user can fix. Its text names the file or flag, the cause and the fix."""


class RankLost(Exception):
    """A collective cannot finish. The text is that of the library which gave up on it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" when something in `known` is close to `word`."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.8)
    return f" Did you mean {close[0]}?" if close else ""


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def printable(text: str) -> str:
    """Escape control characters and stray bytes: one bad byte stalls horovodrun's output."""
    return re.sub(
        "[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text
    )


def _missing(module: str, extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the package {module.partition('.')[0]}, which is not installed. "
        f"Add the extra {extra} with: pip install {EXTRAS[extra]}"
    )


def require_extra(package: str, purpose: str) -> None:
    """Without importing it. A mere folder of its name has no origin."""
    if not getattr(importlib.util.find_spec(package), "origin", None):
        raise _missing(package, package, purpose)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise _missing(module, extra, purpose) from None
