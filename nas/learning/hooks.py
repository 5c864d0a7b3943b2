"""Calls a search method's overridable functions (hooks), and reports their errors clearly."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.ops.user_operation import describe_error
from hvdarts.nas.method import Method, Stage
from hvdarts.nas.method_loading import find_method_class, line_suffix
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.runtime.exits import SharedError, explain_error


class ScoringInterrupted(Exception):
    """Raised on all ranks if the run must stop while a search method is evaluating the supernet."""


class HookRunner:
    """Creates the search method's object, and calls its functions with error checking."""

    def __init__(self, options: ResolvedSearch, space: SearchSpace) -> None:
        self.name, self.file = options.method_file or options.method, options.method_file
        self._frozen_versions: dict[str, str] = {}
        self.method_class = find_method_class(options.method, self.file)
        self.method: Method = self.method_class.__new__(self.method_class)
        # Set here in case a user's __init__ does not call super().__init__.
        vars(self.method).update(options=options, space=space)
        self.call("__init__", options, space)

    def error(self, hook: str, problem: str) -> SharedError:
        """Return an error that reports `problem` in the search method's function named `hook`."""
        where = f"--method {self.name}: {hook}{line_suffix(self.method_class, hook)}"
        return SharedError(f"{where} {problem}. Correct the method.")

    def call(self, hook: str, *args: Any, seed: int | None = None) -> Any:
        """Call the search method's function named `hook`, and return its result.

        An exception in a user-written method is re-raised as a short error that names the hook.
        With a `seed`, torch's CPU generator is seeded for the call and restored afterwards.
        """
        try:
            # Without a seed, the hook continues the random stream that initialises the supernet.
            with torch.random.fork_rng([], enabled=seed is not None):
                if seed is not None:
                    torch.default_generator.manual_seed(seed)
                result = getattr(self.method, hook)(*args)
        except (Exception, SystemExit) as error:
            if not self.file or isinstance(error, ScoringInterrupted) or explain_error(error):
                raise
            raise self.error(hook, f"fails with {describe_error(error, Path(self.file))}") from None
        changed = (
            self._frozen_versions.items() - self._attribute_versions().items()
            if self._frozen_versions
            else set()
        )
        if changed:
            name = min(changed)[0]
            raise self.error(hook, f"changes self.{name}, which a resume would lose. Use state()")
        return result

    def _attribute_versions(self) -> dict[str, str]:
        """Return a fingerprint of each tensor, list, dict or set attribute of the search method.

        Comparing the fingerprints from two calls reveals changes made in place.
        """
        versions = {}
        for name, value in vars(self.method).items():
            if isinstance(value, Tensor):
                versions[name] = str(value._version)
            elif isinstance(value, list | dict | set) and name != "_state":
                versions[name] = repr(value)
        return versions

    def freeze_attributes(self, state: Mapping[str, Tensor | None]) -> None:
        """Attach the `state` tensors to the search method, and make its other attributes read-only.

        Checkpoints save only `state`, so a change to any other attribute would be lost on a resume.
        """
        vars(self.method)["_state"], self._frozen_versions = state, self._attribute_versions()

    def check_tensor(self, hook: str, value: Any, *shapes: tuple[int, ...]) -> Tensor:
        """Return `value` if it is a finite tensor with one of `shapes`, or else raise an error.

        The error blames `hook`, the search method's function that returned `value`.
        """
        if not isinstance(value, Tensor) or tuple(value.shape) not in shapes:
            actual = type(value).__name__
            if isinstance(value, Tensor):
                actual = f"the shape {tuple(value.shape)}"
            expected = " or ".join(map(str, shapes))
            raise self.error(hook, f"returns {actual}, not a tensor of the shape {expected}")
        if not value.isfinite().all():
            raise self.error(hook, "returns a value that is not finite")
        return value

    def stages(self) -> list[Stage]:
        """Return the search method's stages: spans of epochs that each train one supernet.

        Raise an error if the stages' lengths do not add up to --epochs, or if a stage should reuse
        the previous stage's weights but has an incompatible supernet.
        """
        stages, options = self.call("stages"), self.method.options
        if not (
            isinstance(stages, list | tuple) and all(isinstance(item, Stage) for item in stages)
        ):
            raise self.error("stages", "must return a list of Stage")
        if options.epochs < len(stages):
            raise SharedError(
                f"--method {self.name} has {len(stages)} stages, so --epochs {options.epochs} is "
                "too few. Raise it."
            )
        lengths = [stage.epochs for stage in stages]
        if sum(lengths) != options.epochs or not all(type(n) is int and n > 0 for n in lengths):
            raise self.error(
                "stages",
                f"returns stages of {lengths} epochs, but they must be positive integers that add "
                f"up to --epochs {options.epochs}",
            )
        if any(stage.keep is not None and stage.keep < 1 for stage in stages):
            raise self.error("stages", "returns a stage whose keep is below 1")
        for previous, stage in pairwise(stages):
            groups = [
                neighbour.partial_channels or options.partial_channels
                for neighbour in (previous, stage)
            ]
            structures = {
                (
                    neighbour.layers or options.layers,
                    tuple(neighbour.extras),
                    neighbour.pool_bn,
                    neighbour.last_norm,
                )
                for neighbour in (previous, stage)
            }
            if not stage.afresh and (len(structures) > 1 or groups[1] > groups[0]):
                raise self.error(
                    "stages",
                    "returns a stage that cannot inherit the previous stage's weights, as it has "
                    "other layers or narrower candidates, and so needs afresh=True",
                )
        return list(stages)
