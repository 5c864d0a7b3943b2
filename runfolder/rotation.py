"""Finds a run's latest intact checkpoint, and writes new checkpoints in the background.

With each write, the older checkpoints are renumbered and the oldest may be deleted.
"""

import glob
import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hvdarts.config.options import OperatingOptions
from hvdarts.models.errors import ModelError
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.storage import DamagedCheckpoint, serialize
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runfolder.progress import RunProgress
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.files import open_atomically, sync_folder, write_atomically

LATEST, BEST = "checkpoint.pth.tar", "model_best.pth.tar"
MAX_QUEUED = 3  # Each holds a copy of the state in memory.


def rotated_path(folder: Path, age: int) -> Path:
    """Return the path of the checkpoint that is `age` saves old. Age 0 is the latest."""
    return folder / (f"checkpoint.{age}.pth.tar" if age else LATEST)


def best_or_latest(folder: Path) -> Path:
    """Return the path of a run's best checkpoint, or of its latest if it has no best one yet."""
    return folder / (BEST if (folder / BEST).exists() else LATEST)


def _rotated_ages(folder: Path) -> list[int]:
    """Return the numbers N of the files checkpoint.N.pth.tar in `folder`, in ascending order.

    Counting stops at the first gap of two or more numbers. For example, 1, 3, 7 gives [1, 3].
    """
    # A crash can leave a gap of one number. Files after a larger gap are the user's own copies.
    ages: list[int] = []
    while nearest := [n for n in (1, 2) if rotated_path(folder, max(ages, default=0) + n).exists()]:
        ages.append(max(ages, default=0) + nearest[0])
    return ages


def epoch_file(pattern: str, folder: Path, epoch: int) -> Path:
    """Return the path that a --checkpoint-format `pattern` gives for an epoch."""
    return Path(pattern.format(exp=folder, epoch=epoch))


def _epoch_files(pattern: str, folder: Path) -> dict[int, Path]:
    """Return a map from epoch to existing checkpoint file, with the latest epoch first.

    `pattern` is the value of --checkpoint-format, which gives the names of these files.
    """
    with_placeholder = re.sub(r"\{epoch[^}]*\}", "\1", pattern).format(exp=folder)
    parts = os.path.normpath(with_placeholder).split("\1")
    regex = re.compile(r"(\d+)".join(map(re.escape, parts)))
    matches = filter(None, map(regex.fullmatch, glob.glob("*".join(map(glob.escape, parts)))))
    return dict(sorted(((int(match[1]), Path(match[0])) for match in matches), reverse=True))


@dataclass
class RecoveredCheckpoint:
    """The result of looking for a checkpoint to resume: the one found, and any corrupt files."""

    path: Path | None = None
    checkpoint: Checkpoint | None = None  # None with a `path`: another program wrote it.
    damaged: list[Path] = field(default_factory=list)
    in_place: bool = False  # Whether it continues the run folder's own run.

    @classmethod
    def read(cls, path: Path) -> "RecoveredCheckpoint":
        """Read the checkpoint at `path`."""
        return cls(path, Checkpoint.from_content(read_content(path)))


def _read_if_intact(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or None if it is damaged or not an hvdarts checkpoint."""
    with suppress(ModelError):
        return RecoveredCheckpoint.read(path).checkpoint
    return None


def _belongs_to_folder(saved: Checkpoint | None, folder: Path, save: str | None) -> bool:
    """Return whether the checkpoint `saved` was written by the run in `folder`.

    `save` is that run's --save option.
    """
    if saved is None:
        return False
    run, options = saved.experiment.run, saved.experiment.options
    # A checkpoint without a run id does not record its folder, so compare --save instead.
    return run.folder == str(folder.resolve()) if run.id else options.save == save


def find_latest_checkpoint(
    folder: Path, pattern: str | None = None, save: str | None = None
) -> RecoveredCheckpoint:
    """Find the newest intact checkpoint of the run in `folder`.

    `pattern` and `save` are the values of --checkpoint-format and --save. Raises a UsageError if
    the folder holds metrics or corrupt checkpoints, but no usable checkpoint.
    """
    recent = [folder / LATEST, *(rotated_path(folder, age) for age in _rotated_ages(folder))]
    others = [*(_epoch_files(pattern, folder).values() if pattern else []), folder / BEST]
    result = RecoveredCheckpoint()
    for path in filter(Path.exists, recent + others):
        if result.path is not None and path.name != BEST:
            continue
        is_inside = path.resolve().parent.is_relative_to(folder.resolve()) or path.parent == folder
        try:
            candidate = RecoveredCheckpoint.read(path)
        except DamagedCheckpoint:
            if is_inside:
                result.damaged.append(path)
            continue
        if result.path is None and (
            is_inside or _belongs_to_folder(candidate.checkpoint, folder, save)
        ):
            result.path, result.checkpoint, result.in_place = path, candidate.checkpoint, True
    metrics = folder / "metrics.jsonl"
    if result.path is None and (result.damaged or (metrics.exists() and metrics.stat().st_size)):
        cause = (
            f"damaged: {join_first(p.name for p in result.damaged)}"
            if result.damaged
            else "only metrics.jsonl"
        )
        raise UsageError(
            f"{folder} holds a run, but no usable checkpoint ({cause}). Restore a copy; to start "
            "over, choose another --save."
        )
    return result


def find_best_checkpoint(saved: Checkpoint, folder: Path) -> Path | None:
    """Return the path of an intact checkpoint with the run's best validation top-1, or None.

    `saved` is the run's latest checkpoint, which records the step that reached the best top-1.
    """
    step, pattern = saved.progress.best_step, saved.experiment.options.checkpoint_format
    epochs = [row["epoch"] for row in saved.progress.history if row.get("step") == step]
    files = [folder / BEST, *(rotated_path(folder, age) for age in (0, *_rotated_ages(folder)))]
    files += [epoch_file(pattern, folder, epoch) for epoch in epochs if pattern]
    for path in filter(Path.exists, files):
        candidate = _read_if_intact(path)
        if candidate and candidate.is_best_of(saved):
            return path
    return None


def _is_foreign_file(path: Path, experiment: Experiment) -> bool:
    """Return whether `path` exists and was not written by the run that `experiment` describes."""
    if not path.exists():
        return False
    try:
        saved = RecoveredCheckpoint.read(path).checkpoint
    except DamagedCheckpoint:
        with path.open("rb") as file:
            return file.read(2) not in (b"PK", b"")  # Otherwise it is a truncated checkpoint.
    except ModelError:
        return True
    if saved and not saved.experiment.run.id:
        return saved.experiment.options.save != experiment.options.save
    return saved is None or saved.experiment.run.id != experiment.run.id


def check_epoch_file_paths(
    experiment: Experiment, folder: Path, epochs_done: int, resumed: bool
) -> None:
    """Raise a UsageError if saving per-epoch checkpoints would overwrite an unrelated file.

    --checkpoint-format sets the names of the per-epoch checkpoints. Those names must not clash with
    another run's files, or with this run's checkpoint.N.pth.tar files.
    """
    pattern = experiment.options.checkpoint_format
    if not pattern:
        return
    ages = range(1, experiment.options.keep_checkpoints + 2)  # Every age that rotation can see.
    rotated = {os.path.realpath(rotated_path(folder, age)) for age in ages}
    for path in (epoch_file(pattern, folder, epoch) for epoch in ages):
        if os.path.realpath(path) in rotated:
            raise UsageError(
                f"--checkpoint-format would write {path}, where the run keeps a recent "
                "checkpoint. Choose other names, as in {exp}/epoch-{epoch}.pth.tar."
            )
    files = _epoch_files(pattern, folder)
    first_epoch = epochs_done + 1 if resumed else epochs_done
    ahead = [path for epoch, path in files.items() if epoch >= first_epoch]
    for path in ahead[:1] + ahead[-1:]:
        if _is_foreign_file(path, experiment):
            raise UsageError(
                f"--checkpoint-format would overwrite {path}, which is not this run's. Give each "
                "run a pattern of its own, as in {exp}/epoch-{epoch}.pth.tar."
            )


def set_aside(path: Path) -> Path:
    """Rename a corrupt checkpoint by adding .damaged or .damagedN, and return its new path."""
    names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in range(1 << 30))
    return path.rename(next(name for name in names if not name.exists()))


class CheckpointWriter:
    """Writes checkpoints in order on a background thread, and renumbers or deletes older ones."""

    def __init__(
        self,
        folder: Path,
        options: OperatingOptions,
        on_saved: Callable[[RunProgress], None],
        before_write: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.before_write, self.warn = before_write, warn
        self.folder, self.options, self.on_saved = folder, options, on_saved
        self._pool = ThreadPoolExecutor(1)
        self._queue: list[Future[None]] = []
        self._surplus_removed = False

    @property
    def is_busy(self) -> bool:
        """Whether a checkpoint is still being written. Raises the error of any failed write."""
        while self._queue and self._queue[0].done():
            self._queue.pop(0).result()
        return bool(self._queue)

    def submit(self, checkpoint: Checkpoint, best: bool) -> None:
        """Queue a checkpoint for writing, and block if the queue is full.

        The checkpoint must be a copy that training no longer changes. With `best`, it is also
        written as model_best.pth.tar.
        """
        if self.is_busy and len(self._queue) >= MAX_QUEUED:
            self._queue.pop(0).result()
        copies = [self.folder / BEST] if best else []
        progress = checkpoint.progress
        if progress.cursor == 0 < progress.epoch and self.options.checkpoint_format:
            copies.append(epoch_file(self.options.checkpoint_format, self.folder, progress.epoch))
        self._queue.append(self._pool.submit(self._write, checkpoint, copies, self._queue[-1:]))

    def wait(self) -> None:
        while self._queue:
            self._queue.pop(0).result()

    def _write(
        self, checkpoint: Checkpoint, copies: list[Path], earlier_writes: list[Future[None]]
    ) -> None:
        """Write `checkpoint` to each path in `copies`, and then to checkpoint.pth.tar.

        `earlier_writes` holds the futures of previous saves. If any of those saves failed, this
        method raises that error and writes nothing.
        """
        for write in earlier_writes:
            write.result()  # After a failed write, a later one could claim a best that was lost.
        earlier_writes.clear()
        raw = serialize(checkpoint.to_content())
        self.before_write()
        try:
            # Copies come first: a resume from the new latest checkpoint would never write them.
            for path in copies:
                if path != self.folder / BEST and _is_foreign_file(path, checkpoint.experiment):
                    self.warn(
                        "--checkpoint-format names a file that this run did not write: "
                        f"{path} is left as it is."
                    )
                    continue
                if path != self.folder / BEST and path.exists() and not _read_if_intact(path):
                    self.warn(f"{path} is damaged, and was set aside as {set_aside(path).name}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, raw)
            self._write_latest(raw)
            self.on_saved(checkpoint.progress)
        except OSError as error:
            raise UsageError(
                f"Cannot save a checkpoint in {self.folder}: {error.strerror}. Earlier ones are "
                "unharmed. Free some space or fix the disk, and run the same command again."
            ) from None

    def _write_latest(self, raw: bytes) -> None:
        """Atomically write the serialised checkpoint `raw` to checkpoint.pth.tar.

        The previous checkpoint becomes checkpoint.1.pth.tar, and so on. The oldest are deleted, so
        that at most --keep-checkpoints remain.
        """
        keep = self.options.keep_checkpoints
        with open_atomically(self.folder / LATEST) as file:
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
            # The new one is on disk, so the older ones may now move down.
            for age in reversed([age for age in _rotated_ages(self.folder) if age + 1 < keep]):
                rotated_path(self.folder, age).replace(rotated_path(self.folder, age + 1))
            if keep > 1 and (self.folder / LATEST).exists():
                _keep_as(self.folder / LATEST, rotated_path(self.folder, 1))
        if not self._surplus_removed:
            self._remove_surplus()
        sync_folder(self.folder)

    def _remove_surplus(self) -> None:
        """Delete the checkpoints that this run kept under an earlier, higher --keep-checkpoints."""
        for age in _rotated_ages(self.folder):
            path = rotated_path(self.folder, age)
            saved = _read_if_intact(path) if age >= self.options.keep_checkpoints else None
            # A user's copy at this number was saved with a --keep-checkpoints too low to reach it.
            if saved and saved.experiment.options.keep_checkpoints > age:
                path.unlink()
        self._surplus_removed = True


def _keep_as(latest: Path, previous: Path) -> None:
    """Hard-link the checkpoint file `latest` to `previous`, or rename it if linking fails."""
    previous.unlink(missing_ok=True)
    try:
        os.link(latest, previous)  # Readers never find the latest one missing.
    except OSError:
        latest.replace(previous)
