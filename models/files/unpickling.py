"""Loads other programs' pickles and torch.save files without importing or running their code.

Training scripts often save arbitrary objects beside their tensors, for example their `args`. Here
torch's `weights_only` loader gets a harmless stand-in for each class or function that a file names.
"""

import io
import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch.serialization import safe_globals

_PYTHON_2 = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "xrange": "range",
    "unicode": "str",
    "long": "int",
}
# Plain values that pickle stores as a call. Any other call is refused.
_MAPPINGS = re.compile(
    r"collections\.defaultdict|builtins\.dict|types\.SimpleNamespace|copyreg\._reconstructor"
    r"|[\w.]+\.(EasyDict|AttributeDict|AttrDict|CfgNode|ConfigDict|Munch)"
)
_VALUES = re.compile(
    r"(pathlib|datetime|decimal|fractions|zoneinfo|numpy\.random)\.[\w.]+"
    r"|builtins\.(range|slice|frozenset|bytes)|numpy\.[\w.]+\._reconstruct"
    r"|[\w.]+\.(InterpolationMode|RunningStage|TrainerFn|TorchVersion)"
)
_LEGACY_PICKLES = 4  # A file from before torch 1.6 has: magic number, version, system, content.


class UnsafePickle(Exception):
    """Raised for a file that is intact but cannot be loaded without the risk of running code."""


class _MappingStandIn:
    """Replaces a dict-like class during unpickling, so that its objects load as OrderedDicts."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _ListStandIn:
    """Replaces a list-like class during unpickling, so that its objects load as plain lists."""

    def __new__(cls, items: Any = (), *_: Any) -> Any:
        # Return a plain list, because torch 2.9's loader refuses to append to a subclass of list.
        return list(items)


class _NeverCalled(type):
    """A metaclass for dummy classes that raise `UnsafePickle` when they are called.

    For safe unpickling, a dummy class replaces each unknown class or function in the pickle.
    """

    def __call__(cls, *_: Any) -> Any:
        raise UnsafePickle(f"it calls {cls.__name__}, and loading that could run code")


class _ValueStandIn(list[Any]):
    """Replaces a harmless class, such as a path or a date, during unpickling.

    Each object loads as a list of its constructor's arguments.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(arguments)

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: _ValueStandIn, raw: bytes | str) -> Any:
    """Decode a pickled NumPy scalar to a Python number, or to None if it is not numeric.

    Third-party checkpoints often hold such scalars, for example a learning rate or an accuracy.
    """
    if not re.fullmatch(r"[biuf]\d", dtype[0]):
        return None
    return np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, dtype[0]).item()


def _stand_in(name: str) -> Any:
    """Return a harmless substitute for a class or function that a pickle refers to by `name`.

    For example, "collections.deque" gets a substitute that loads as a plain list. An unknown name
    gets a substitute that raises `UnsafePickle` when called.
    """
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", name):
        return _numpy_scalar
    if _MAPPINGS.fullmatch(name):
        return _MappingStandIn
    if name in ("collections.deque", "builtins.list"):
        return _ListStandIn
    if name == "numpy.dtype" or _VALUES.fullmatch(name):
        return _ValueStandIn
    return _NeverCalled(name, (_MappingStandIn,), {})


def _referenced_globals(raw: bytes) -> set[str]:
    """Return the dotted names of all classes and functions that a torch.save file refers to."""
    stream, count = io.BytesIO(raw), _LEGACY_PICKLES
    if raw.startswith(b"PK"):
        archive = zipfile.ZipFile(stream)
        inner = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        if inner.replace("data.pkl", "constants.pkl") in archive.namelist():
            raise UnsafePickle("it is a TorchScript program, and loading that could run code")
        stream, count = io.BytesIO(archive.read(inner)), 1
    names = set()
    for code, argument, _ in (step for _ in range(count) for step in pickletools.genops(stream)):
        if code.name == "GLOBAL":
            names.add(".".join(_PYTHON_2.get(part, part) for part in str(argument).split()))
        elif code.name == "FRAME":
            raise UnsafePickle(
                "it was saved with a pickle_protocol over 3, which is not read safely"
            )
    return names


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise UnsafePickle(f"it refers to {module}.{name}, and loading that could run code")


def load_plain_data(raw: bytes) -> Any:
    """Load a pickle that holds only built-in containers, numbers and text.

    Raise UnsafePickle if it names any class or function, and ValueError if it is damaged.
    """
    try:
        return _PlainUnpickler(io.BytesIO(raw)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(str(error)) from None


def load_as_data(raw: bytes) -> Any:
    """Load a torch.save file's bytes without importing or running any code that the file names.

    Each class or function in the pickle is replaced by a harmless stand-in.
    """
    names = _referenced_globals(raw)
    for name in sorted(names):
        if name.partition(".")[0] in ("os", "posix", "nt", "sys"):  # torch blocks these.
            raise UnsafePickle(f"it refers to {name}, and loading that could run code")
    try:
        with safe_globals([_ValueStandIn, *((_stand_in(name), name) for name in names)]):
            return torch.load(io.BytesIO(raw), "cpu", weights_only=True, encoding="latin1")
    except (pickle.UnpicklingError, TypeError, ValueError):
        # A file from before torch 1.6 has no checksum, so it counts as damaged, unless it holds
        # whole modules, which torch cannot load safely from that format.
        if not (raw.startswith(b"PK") or any(name.startswith("torch.nn.") for name in names)):
            raise
        raise UnsafePickle("it holds Python objects, and loading those could run code") from None
