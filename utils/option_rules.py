"""Enums that are attached to command-line options to say how each option is treated.

`Resume` says whether an option may change when a run is resumed. `Compare` says whether two runs
that differ in the option are different experiments. `Trait` marks other special cases.
"""

from enum import Enum, auto


class Resume(Enum):
    """Says whether a command-line option may change when a run is resumed."""

    # The command must give the stored value. With --resume, it may also leave the option out.
    FIXED = auto()
    # As FIXED, but the checkpoint supplies the value, so no command has to repeat it.
    INHERITED = auto()
    # The command may name the same thing in another way. The stored text is kept.
    SAME_CONTENT = auto()
    # The option may change. With --resume, it keeps the stored value unless the command names it.
    MAY_CHANGE = auto()
    # The option may change, but even without --resume only if the command names it.
    KEPT_UNLESS_NAMED = auto()
    # The option may change. No training step reads it, but a search derives its cell again.
    REDERIVES_CELL = auto()
    # The stored value is never used, so that a limit or a device does not bind the next launch.
    PER_LAUNCH = auto()
    # As PER_LAUNCH, except that --resume restores the path while --data stays the same.
    DATA_PATH = auto()
    # As PER_LAUNCH, and the option is neither written to config.toml nor read from --config.
    COMMAND_LINE_ONLY = auto()


class Compare(Enum):
    """Whether runs that differ in a given command-line option count as different experiments."""

    BY_VALUE = auto()  # They are.
    BY_EFFECT = auto()  # They are if the effect differs, such as the size of a micro-batch.
    BY_CONTENT = auto()  # The option locates an input. The provenance's hash of it is compared.
    NEVER = auto()  # They are not: the option changes at most the rounding or the random numbers.


class Trait(Enum):
    """Labels for command-line options that need special handling.

    For example, `SCALES_WITH_EPOCHS` marks an option whose default is rescaled when --epochs
    changes.
    """

    # Start-up reads the option before it opens the data, so --resume restores it first.
    NEEDED_AT_START = auto()
    # Fixed options are derived from it, so the checkpoint records its value at the first launch.
    SETS_OTHER_OPTIONS = auto()
    # The recipe's value is a count that is scaled when --epochs changes.
    SCALES_WITH_EPOCHS = auto()
    # It shapes only networks that are built from cells, and not baselines such as resnet50.
    CELL_NETWORKS_ONLY = auto()
    # A search with --init-from takes its value from the earlier search.
    DEFINES_SUPERNET = auto()
    # The papers state no value for it, so no value is a departure from a paper.
    NOT_IN_PAPERS = auto()


# A stored run is refused, or keeps its value, if one of these options changes.
UNCHANGEABLE = (Resume.FIXED, Resume.INHERITED)
# The stored value of these options does not carry over to the next launch.
NOT_CARRIED_OVER = (Resume.PER_LAUNCH, Resume.DATA_PATH, Resume.COMMAND_LINE_ONLY)
