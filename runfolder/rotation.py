"""A run's checkpoint files: finding the last good one, and writing new ones in the background."""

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
from hvdarts.runfolder.progress import Progress
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.files import replacing, sync_folder, write_atomically

LATEST, BEST = "checkpoint.pth.tar", "model_best.pth.tar"
MOST_QUEUED = 3  # Each holds a copy of the state in memory.


def older(folder: Path, age: int) -> Path:
    return folder / (f"checkpoint.{age}.pth.tar" if age else LATEST)


def _ages(folder: Path) -> list[int]:
    """A kill can leave one gap. Beyond a wider one are copies that somebody made by hand."""
    ages: list[int] = []
    while nearest := [n for n in (1, 2) if older(folder, max(ages, default=0) + n).exists()]:
        ages.append(max(ages, default=0) + nearest[0])
    return ages


def epoch_file(pattern: str, folder: Path, epoch: int) -> Path:
    return Path(pattern.format(exp=folder, epoch=epoch))


def _epoch_files(pattern: str, folder: Path) -> dict[int, Path]:
    """The files that `pattern` has made, by epoch, newest first."""
    marked = re.sub(r"\{epoch[^}]*\}", "\1", pattern).format(exp=folder)
    parts = os.path.normpath(marked).split("\1")
    shape = re.compile(r"(\d+)".join(map(re.escape, parts)))
    found = filter(None, map(shape.fullmatch, glob.glob("*".join(map(glob.escape, parts)))))
    return dict(sorted(((int(match[1]), Path(match[0])) for match in found), reverse=True))


@dataclass
class Recovered:
    path: Path | None = None
    checkpoint: Checkpoint | None = None  # None with a `path`: another program wrote it.
    damaged: list[Path] = field(default_factory=list)
    in_place: bool = False  # It is the folder's own run.

    @classmethod
    def of(cls, path: Path) -> "Recovered":
        return cls(path, Checkpoint.read(read_content(path)))


def _whole(path: Path) -> Checkpoint | None:
    with suppress(ModelError):
        return Recovered.of(path).checkpoint
    return None


def _of_this_folder(saved: Checkpoint | None, folder: Path, save: str | None) -> bool:
    if saved is None:
        return False
    run, options = saved.experiment.run, saved.experiment.options
    return run.folder == str(folder.resolve()) if run.id else options.save == save


def recover(folder: Path, pattern: str | None = None, save: str | None = None) -> Recovered:
    """The newest checkpoint that is whole. `save` is the flag that named the folder."""
    recent = [folder / LATEST, *(older(folder, age) for age in _ages(folder))]
    others = [*(_epoch_files(pattern, folder).values() if pattern else []), folder / BEST]
    found = Recovered()
    for path in filter(Path.exists, recent + others):
        if found.path is not None and path.name != BEST:
            continue
        inside = path.resolve().parent.is_relative_to(folder.resolve()) or path.parent == folder
        try:
            whole = Recovered.of(path)
        except DamagedCheckpoint:
            found.damaged += [path] * inside
            continue
        if found.path is None and (inside or _of_this_folder(whole.checkpoint, folder, save)):
            found.path, found.checkpoint, found.in_place = path, whole.checkpoint, True
    metrics = folder / "metrics.jsonl"
    if found.path is None and (found.damaged or (metrics.exists() and metrics.stat().st_size)):
        cause = (
            f"damaged: {some(p.name for p in found.damaged)}"
            if found.damaged
            else "only metrics.jsonl"
        )
        raise UsageError(
            f"{folder} holds a run, but no usable checkpoint ({cause}). Restore a copy; to start "
            "over, choose another --save."
        )
    return found


def find_best(saved: Checkpoint, folder: Path) -> Path | None:
    """A whole checkpoint in or of `folder`, from the very step at which `saved` scored its best."""
    step, pattern = saved.progress.best_step, saved.experiment.options.checkpoint_format
    epochs = [row["epoch"] for row in saved.progress.history if row.get("step") == step]
    files = [folder / BEST, *(older(folder, age) for age in (0, *_ages(folder)))]
    files += [epoch_file(pattern, folder, epoch) for epoch in epochs if pattern]
    for path in filter(Path.exists, files):
        if (other := _whole(path)) and other.is_best_of(saved):
            return path
    return None


def _is_anothers(path: Path, experiment: Experiment) -> bool:
    """Return whether `path` holds a file that the run of `experiment` did not write.

    A checkpoint whose run id is unknown is attributed by its --save.
    """
    if not path.exists():
        return False
    try:
        saved = Recovered.of(path).checkpoint
    except DamagedCheckpoint:
        with path.open("rb") as file:
            return file.read(2) not in (b"PK", b"")  # Otherwise one of ours, cut short.
    except ModelError:
        return True
    if saved and not saved.experiment.run.id:
        return saved.experiment.options.save != experiment.options.save
    return saved is None or saved.experiment.run.id != experiment.run.id


def require_own_epoch_files(experiment: Experiment, folder: Path, done: int, resumed: bool) -> None:
    """Refuse a --checkpoint-format that would overwrite another's file after `done` epochs."""
    if not (pattern := experiment.options.checkpoint_format):
        return
    ages = range(1, experiment.options.keep_checkpoints + 2)  # All that `_ages` can reach.
    rotated = {os.path.realpath(older(folder, age)) for age in ages}
    for path in (epoch_file(pattern, folder, epoch) for epoch in ages):
        if os.path.realpath(path) in rotated:
            raise UsageError(
                f"--checkpoint-format would write {path}, where the run keeps a recent "
                "checkpoint. Choose other names, as in {exp}/epoch-{epoch}.pth.tar."
            )
    files = _epoch_files(pattern, folder)
    ahead = [path for epoch, path in files.items() if epoch >= done + resumed]
    for path in ahead[:1] + ahead[-1:]:
        if _is_anothers(path, experiment):
            raise UsageError(
                f"--checkpoint-format would overwrite {path}, which is not this run's. Give each "
                "run a pattern of its own, as in {exp}/epoch-{epoch}.pth.tar."
            )


def set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in range(1 << 30))
    return path.rename(next(name for name in names if not name.exists()))


class CheckpointWriter:
    def __init__(
        self,
        folder: Path,
        options: OperatingOptions,
        on_saved: Callable[[Progress], None],
        before_write: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.before_write, self.warn = before_write, warn
        self.folder, self.options, self.on_saved = folder, options, on_saved
        self._pool = ThreadPoolExecutor(1)
        self._queue: list[Future[None]] = []

    @property
    def busy(self) -> bool:
        """Also raises the error of a write that has failed."""
        while self._queue and self._queue[0].done():
            self._queue.pop(0).result()
        return bool(self._queue)

    def submit(self, checkpoint: Checkpoint, best: bool) -> None:
        """It must be a copy that training does not touch."""
        if self.busy and len(self._queue) >= MOST_QUEUED:
            self._queue.pop(0).result()
        copies, progress = [self.folder / BEST] * best, checkpoint.progress
        if progress.cursor == 0 < progress.epoch and self.options.checkpoint_format:
            copies.append(epoch_file(self.options.checkpoint_format, self.folder, progress.epoch))
        self._queue.append(self._pool.submit(self._write, checkpoint, copies, self._queue[-1:]))

    def wait(self) -> None:
        while self._queue:
            self._queue.pop(0).result()

    def _write(
        self, checkpoint: Checkpoint, copies: list[Path], before: list[Future[None]]
    ) -> None:
        for write in before:
            write.result()  # After a failed write, a later one could claim a best that was lost.
        before.clear()
        raw = serialize(checkpoint.write())
        self.before_write()
        try:
            # Copies come first: once the latest checkpoint counts an epoch, nothing repeats it.
            for path in copies:
                if path != self.folder / BEST and _is_anothers(path, checkpoint.experiment):
                    self.warn(
                        f"--checkpoint-format meets another's files: {path} is left as it is."
                    )
                    continue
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
        keep = self.options.keep_checkpoints
        with replacing(self.folder / LATEST) as file:
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
            # The new one is on disk, so the older ones may now move down.
            for age in reversed([age for age in _ages(self.folder) if age + 1 < keep]):
                older(self.folder, age).replace(older(self.folder, age + 1))
            if keep > 1 and (self.folder / LATEST).exists():
                _keep_as(self.folder / LATEST, older(self.folder, 1))
        for age in _ages(self.folder):
            if age >= keep:
                older(self.folder, age).unlink()
        sync_folder(self.folder)


def _keep_as(latest: Path, previous: Path) -> None:
    previous.unlink(missing_ok=True)
    try:
        os.link(latest, previous)  # Readers never find the latest one missing.
    except OSError:
        latest.replace(previous)
