"""Retries image reads during a storage outage, so that good images are not counted as damaged."""

import errno
import time

from hvdarts.loaders.files.source import Payload, Source

# These errors are blamed on the one file, and not on the storage, if other files can be read.
_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)
PROBES, RETRY_SECONDS = 5, 0.5


class Outage(Exception):
    """Raised when the storage that holds the data is still unreadable after all retries."""


def _others_are_there(source: Source) -> bool:
    """Return whether at least half of a few images, spread over `source`, can be read."""
    probes, failures = source.spread(PROBES), 0
    for i in probes:
        try:
            source.read(i)
        except (OSError, ValueError):
            failures += 1
    return 2 * failures <= len(probes)


class PatientReader:
    """A callable that reads one image, and retries for a limited time while the storage is down."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # Set to 0 after an outage, so later reads do not wait.

    def __call__(self, source: Source, index: int) -> Payload:
        deadline, storage_was_up = time.monotonic() + self.patience, False
        while True:
            try:
                return source.read(index)
            except OSError as error:
                if error.errno in _OF_ONE_FILE and _others_are_there(source):
                    # Blame the file only the second time: the storage may just have come back.
                    if storage_was_up:
                        raise
                    storage_was_up = True
                elif time.monotonic() < deadline:
                    time.sleep(RETRY_SECONDS)
                else:
                    self.patience = 0
                    raise Outage(f"{source.name(index)}: {error.strerror or error}") from None
