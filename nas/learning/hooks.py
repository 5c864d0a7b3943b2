"""Calls a search method's overridable functions (hooks), and reports their errors clearly."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.ops.seeding import python_and_numpy_seeded, seeded
from hvdarts.models.ops.user_operation import describe_error
from hvdarts.nas.learning.layer_settings import LayerSettings
from hvdarts.nas.learning.lost_state import LostStateFinder, layers_of
from hvdarts.nas.method import Method, Stage
from hvdarts.nas.method_loading import find_method_class, line_suffix
from hvdarts.nas.method_log import MethodLog
from hvdarts.nas.method_settings import setting_values
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.runtime.exits import SharedError, explain_error
from hvdarts.utils.rng import Purpose, derive_seed

BUILDING_HOOKS = ("adapt", "start", "state")
# These run again in every launch, so what they logged would depend on the number of resumes.
_SETUP_HOOKS = ("__init__", "check", "stages", *BUILDING_HOOKS)


class ScoringInterrupted(Exception):
    """Raised on all ranks if the run must stop while a search method is evaluating the supernet."""


class HookRunner:
    """Creates the search method's object, and calls its functions with error checking."""

    def __init__(
        self, options: ResolvedSearch, space: SearchSpace, hashes: dict[str, str] | None = None
    ) -> None:
        """Create the method. A user's files must have the `hashes`, if those are given."""
        self.name, self.file = options.method_file or options.method, options.method_file
        self.layer_settings = LayerSettings({})
        self._lost_state: LostStateFinder | None = None
        self._calls: Counter[str] = Counter()
        # For the hooks whose random numbers are the same in every step and stage.
        self.constant_seed = derive_seed(options.seed, Purpose.METHOD, 0)
        self.method_class = find_method_class(options.method, self.file, options.seed, hashes)
        self.method: Method = self.method_class.__new__(self.method_class)
        self.log, self.settings = MethodLog(), setting_values(self.method_class, options.set)
        # Set here in case a user's __init__ does not call super().__init__.
        vars(self.method).update(
            self.settings, options=options, space=space, _logged_metrics=self.log
        )
        self.call("__init__", options, space)

    def error(self, hook: str, problem: str) -> SharedError:
        """Return an error that reports `problem` in the search method's function named `hook`."""
        where = f"--method {self.name}: {hook}{line_suffix(self.method_class, hook)}"
        return SharedError(f"{where} {problem}. Correct the method.")

    def is_user_hook(self, hook: str) -> bool:
        """Return whether the user wrote the method's function named `hook`."""
        owner = next(cls for cls in self.method_class.__mro__ if hook in vars(cls))
        return hook in vars(self.method) or not owner.__module__.startswith("hvdarts.nas.")

    @property
    def cuda_graph_obstacle(self) -> str | None:
        """Why replaying a CUDA graph could differ from running the supernet, or None.

        A replay runs no Python code, so it keeps each layer's settings as they were at the capture.
        """
        if self.method_class.sparse:
            return "runs different candidates in each step"
        if self.is_user_hook("adapt"):
            return "changes the supernet's layers"
        if self.is_user_hook("before_step"):
            return "can change the supernet's layers in before_step"
        return None

    @property
    def can_change_layers_between_epochs(self) -> bool:
        return self.is_user_hook("before_epoch") or self.is_user_hook("after_epoch")

    @contextmanager
    def _seeded(self, hook: str, seed: int | None) -> Iterator[None]:
        """Seed the random generators for one call of `hook`."""
        if hook in BUILDING_HOOKS:
            # These continue torch's stream of the numbers that initialise the supernet.
            keys = torch.initial_seed(), Purpose.METHOD, self._calls.total()
            with python_and_numpy_seeded(derive_seed(*keys)):
                yield
        elif self.file:
            with seeded(self.constant_seed if seed is None else seed):
                yield
        else:  # The built-in methods use only this generator, and seeding all takes longer.
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.constant_seed if seed is None else seed)
                yield

    def call(self, hook: str, *args: Any, seed: int | None = None) -> Any:
        """Call the search method's function named `hook`, and return its result.

        Its random numbers follow `seed`, or by default --seed. An exception in a user-written
        method is re-raised as a short error that names the hook.
        """
        self._calls[hook] += 1
        # Only a hook's 1st, 2nd, 4th, 8th... call is checked, since a method may hold large tables.
        # `refuse_lost_state` covers the other calls before every checkpoint.
        finder = self._lost_state if self._calls[hook].bit_count() == 1 else None
        if finder:
            self._refuse_change(finder.change_in_method())
        try:
            with self._seeded(hook, seed), self.log.open_if(hook not in _SETUP_HOOKS):
                result = getattr(self.method, hook)(*args)
        except (Exception, SystemExit) as error:
            if not self.file or isinstance(error, ScoringInterrupted) or explain_error(error):
                raise
            raise self.error(hook, f"fails with {describe_error(error, Path(self.file))}") from None
        if finder:
            self._refuse_change(finder.change_in_method(), hook)
        return result

    def watch(self, supernet: nn.Module) -> None:
        """Start to track what a user's method changes, now that it and `supernet` are built."""
        if self.file:
            self.layer_settings = LayerSettings(layers_of(self.method, supernet))
            self._lost_state = LostStateFinder(self.method, supernet)

    def refuse_lost_state(self) -> None:
        """Raise an error if a user's method has made a change that no checkpoint would save."""
        finder = self._lost_state
        if finder:
            self._refuse_change(finder.change_in_method() or finder.change_in_supernet())

    def _refuse_change(self, name: str | None, hook: str | None = None) -> None:
        """Raise an error if `name` names a changed variable. `hook` has changed it, if given."""
        if not name:
            return
        culprit = f"{hook}{line_suffix(self.method_class, hook)}" if hook else "a hook or layer"
        raise SharedError(
            f"--method {self.name}: {culprit} changes {name}, which a resume would lose. Keep "
            "values that change in state() or in a layer's buffers, cache with functools.cache, "
            "and draw from `draws` or the global random generators."
        )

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
