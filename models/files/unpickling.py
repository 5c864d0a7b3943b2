"""Reading a torch file that holds Python values beside its tensors, such as its script's `args`.

torch's `weights_only` reader does the work. Each class or function that the file names is
replaced by a stand-in from here, so nothing is imported and none of the file's code is run.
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
_LEGACY_PICKLES = 4  # Before torch 1.6: a magic number, a version, the system, the content.


class Unreadable(Exception):
    """The file is whole, but cannot be read as data; the text says why."""


class _Mapping:
    """Becomes a dict, which takes the object's items and attributes."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _List:
    """Becomes a list of the object's items: torch 2.9 appends to no subclass of one."""

    def __new__(cls, items: Any = (), *_: Any) -> Any:
        return list(items)


class _NeverCalled(type):
    def __call__(cls, *_: Any) -> Any:
        raise Unreadable(f"it calls {cls.__name__}, and loading that could run code")


class _Value(list[Any]):
    """Holds the arguments that the value was made from."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(arguments)

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: _Value, raw: bytes | str) -> Any:
    """Old scripts store a rate or a score as one."""
    if not re.fullmatch(r"[biuf]\d", dtype[0]):
        return None
    return np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, dtype[0]).item()


def _stand_in(name: str) -> Any:
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", name):
        return _numpy_scalar
    if _MAPPINGS.fullmatch(name):
        return _Mapping
    if name in ("collections.deque", "builtins.list"):
        return _List
    if name == "numpy.dtype" or _VALUES.fullmatch(name):
        return _Value
    return _NeverCalled(name, (_Mapping,), {})


def _names_in(raw: bytes) -> set[str]:
    stream, count = io.BytesIO(raw), _LEGACY_PICKLES
    if raw.startswith(b"PK"):
        archive = zipfile.ZipFile(stream)
        inner = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        if inner.replace("data.pkl", "constants.pkl") in archive.namelist():
            raise Unreadable("it is a TorchScript program, and loading that could run code")
        stream, count = io.BytesIO(archive.read(inner)), 1
    names = set()
    for code, argument, _ in (step for _ in range(count) for step in pickletools.genops(stream)):
        if code.name == "GLOBAL":
            names.add(".".join(_PYTHON_2.get(part, part) for part in str(argument).split()))
        elif code.name == "FRAME":
            raise Unreadable("it was saved with a pickle_protocol over 3, which is not read safely")
    return names


def load_as_data(raw: bytes) -> Any:
    names = _names_in(raw)
    for name in sorted(names):
        if name.partition(".")[0] in ("os", "posix", "nt", "sys"):  # torch takes no stand-in.
            raise Unreadable(f"it refers to {name}, and loading that could run code")
    try:
        with safe_globals([_Value, *((_stand_in(name), name) for name in names)]):
            return torch.load(io.BytesIO(raw), "cpu", weights_only=True, encoding="latin1")
    except (pickle.UnpicklingError, TypeError, ValueError):
        # The old format has no checksum to rule out damage, and torch reads no modules in it.
        if not (raw.startswith(b"PK") or any(name.startswith("torch.nn.") for name in names)):
            raise
        raise Unreadable("it holds Python objects, and loading those could run code") from None
