"""Calling a method's hooks: with seeded draws, and with one clear error for a fault in them."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.ops.user_operation import failure
from hvdarts.nas.method import Method, Stage
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.own_method import method_class, place_of
from hvdarts.nas.spaces.space import Space
from hvdarts.runtime.exits import SharedError, explain


class Interrupted(Exception):
    """The ranks have agreed to stop, in the midst of a hook's scoring."""


class Hooks:
    def __init__(self, options: ResolvedSearch, space: Space) -> None:
        self.name, self.file = options.method_file or options.method, options.method_file
        self._sealed: dict[str, str] = {}
        self.kind = method_class(options.method, self.file)
        self.method: Method = self.kind.__new__(self.kind)
        vars(self.method).update(options=options, space=space)  # Even if it forgets super().
        self.call("__init__", options, space)

    def error(self, hook: str, problem: str) -> SharedError:
        where = f"--method {self.name}: {hook}{place_of(self.kind, hook)}"
        return SharedError(f"{where} {problem}. Correct the method.")

    def call(self, hook: str, *given: Any, seed: int | None = None) -> Any:
        """Without a `seed`, it goes on with the draws that build the supernet."""
        try:
            with torch.random.fork_rng([], enabled=seed is not None):
                if seed is not None:
                    torch.default_generator.manual_seed(seed)
                found = getattr(self.method, hook)(*given)
        except (Exception, SystemExit) as error:
            if not self.file or isinstance(error, Interrupted) or explain(error):
                raise
            raise self.error(hook, f"fails with {failure(error, Path(self.file))}") from None
        if self._sealed and (changed := self._sealed.items() - self._attributes().items()):
            name = min(changed)[0]
            raise self.error(hook, f"changes self.{name}, which a resume would lose. Use state()")
        return found

    def _attributes(self) -> dict[str, str]:
        """A mark of each that can be changed in place."""
        own = {name: x for name, x in vars(self.method).items() if name != "_state"}
        plain = {name: repr(x) for name, x in own.items() if isinstance(x, list | dict | set)}
        return plain | {name: str(x._version) for name, x in own.items() if isinstance(x, Tensor)}

    def seal(self, state: Mapping[str, Tensor | None]) -> None:
        """From here on, the method may change only these."""
        vars(self.method)["_state"], self._sealed = state, self._attributes()

    def checked(self, hook: str, value: Any, *shapes: tuple[int, ...]) -> Tensor:
        if not isinstance(value, Tensor) or tuple(value.shape) not in shapes:
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else None
            wanted = " or ".join(map(str, shapes))
            raise self.error(
                hook, f"gives {found or type(value).__name__}, not a tensor of the shape {wanted}"
            )
        if not value.isfinite().all():
            raise self.error(hook, "gives a value that is not finite")
        return value

    def stages(self) -> list[Stage]:
        stages, options = self.call("stages"), self.method.options
        if not (isinstance(stages, list | tuple) and all(isinstance(x, Stage) for x in stages)):
            raise self.error("stages", "must give a list of Stage")
        if options.epochs < len(stages):
            raise SharedError(
                f"--method {self.name} has {len(stages)} stages, so --epochs {options.epochs} is "
                "too few. Raise it."
            )
        spans = [stage.epochs for stage in stages]
        if sum(spans) != options.epochs or not all(type(n) is int and n > 0 for n in spans):
            raise self.error("stages", f"gives {spans} epochs, where --epochs is {options.epochs}")
        if any(stage.keep is not None and stage.keep < 1 for stage in stages):
            raise self.error("stages", "keeps no candidate")
        for before, stage in pairwise(stages):
            groups = [own.partial_channels or options.partial_channels for own in (before, stage)]
            forms = {
                (own.layers or options.layers, tuple(own.extras), own.pool_bn, own.last_norm)
                for own in (before, stage)
            }
            if not stage.afresh and (len(forms) > 1 or groups[1] > groups[0]):
                raise self.error("stages", "carries weights on to a supernet that cannot take them")
        return list(stages)
