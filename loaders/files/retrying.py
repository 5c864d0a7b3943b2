"""Retries image reads during a storage outage, so that good images are not counted as damaged."""

import errno
import time

from hvdarts.loaders.files.source import ImagePayload, ImageSource

# These errors are blamed on the one file, and not on the storage, if other files can be read.
_PER_FILE_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)
PROBE_COUNT, RETRY_INTERVAL_SECONDS = 5, 0.5


class StorageOutage(Exception):
    """Raised when the storage that holds the data is still unreadable after all retries."""


def _is_storage_up(source: ImageSource) -> bool:
    """Try to read five images spread over `source`, and return whether at least half succeed."""
    probes, failures = source.spaced_indices(PROBE_COUNT), 0
    for i in probes:
        try:
            source.read(i)
        except (OSError, ValueError):
            failures += 1
    return 2 * failures <= len(probes)


class RetryingReader:
    """A callable that reads one image, and retries for a limited time while the storage is down."""

    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds  # Set to 0 after an outage, so later reads do not wait.

    def __call__(self, source: ImageSource, index: int) -> ImagePayload:
        deadline, storage_was_up = time.monotonic() + self.retry_seconds, False
        while True:
            try:
                return source.read(index)
            except OSError as error:
                if error.errno in _PER_FILE_ERRNOS and _is_storage_up(source):
                    # Blame the file only the second time: the storage may just have come back.
                    if storage_was_up:
                        raise
                    storage_was_up = True
                elif time.monotonic() < deadline:
                    time.sleep(RETRY_INTERVAL_SECONDS)
                else:
                    self.retry_seconds = 0
                    raise StorageOutage(
                        f"{source.name(index)}: {error.strerror or error}"
                    ) from None
