"""Reading an image through a passing outage. Storage that fails says nothing of the image."""

import errno
import time

from hvdarts.loaders.files.source import Payload, Source

# These can be one file's own fault, if the other files can be read.
_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)
PROBES, RETRY_SECONDS = 5, 0.5


class Outage(Exception):
    """The data cannot be read just now."""


def _others_are_there(source: Source) -> bool:
    probes, failures = source.spread(PROBES), 0
    for i in probes:
        try:
            source.read(i)
        except (OSError, ValueError):
            failures += 1
    return 2 * failures <= len(probes)


class PatientReader:
    def __init__(self, patience: float) -> None:
        self.patience = patience  # Seconds. Once it is spent, no later read waits again.

    def __call__(self, source: Source, index: int) -> Payload:
        deadline, others_were_there = time.monotonic() + self.patience, False
        while True:
            try:
                return source.read(index)
            except OSError as error:
                if error.errno in _OF_ONE_FILE and _others_are_there(source):
                    if others_were_there:  # Twice, or the storage may just have come back.
                        raise
                    others_were_there = True
                elif time.monotonic() < deadline:
                    time.sleep(RETRY_SECONDS)
                else:
                    self.patience = 0
                    raise Outage(f"{source.name(index)}: {error.strerror or error}") from None
