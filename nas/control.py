"""--recipe random: a cell with no search behind it, which any search should beat."""

from contextlib import closing, suppress
from typing import cast

from config.request import Request
from config.resolve import DataTraits, resolve
from config.search import ResolvedSearch
from exchange.world import World
from loaders.sets.datasets import open_dataset
from models.ops.user_file import all_operations, read_operations
from nas.derive import random_cells
from nas.opening import SearchOpening
from nas.results import closing_lines, genotype_file
from nas.spaces.space import SupernetSpec
from runfolder.folder import RunFolder
from runfolder.progress import Progress
from runtime.exits import note_change
from runtime.shared_data import data_paths, traits_of
from training.start.earlier import choose_folder, earlier_work
from utils.errors import UsageError


def _traits(request: Request) -> DataTraits:
    """They only choose the advised recipe. A draw needs no data, so it may lie elsewhere."""
    if request.has_data:
        with suppress(UsageError):
            paths = data_paths(request.stated)
            return traits_of(open_dataset(paths, paths.index()))
    return DataTraits()


def draw_cell(request: Request, world: World) -> None:
    """For rank 0 alone."""
    options = cast(ResolvedSearch, resolve(request, world.size))
    spec = SupernetSpec(candidates=options.candidates)
    spec.look_up(all_operations(read_operations(options.operations)))
    cells = random_cells(spec, options.seed, options.max_skips)
    files = genotype_file(cells, options, Progress())
    with closing(RunFolder(choose_folder(request, SearchOpening()), world)) as folder:
        earlier = (folder.path / name for name in files if (folder.path / name).exists())
        if earlier_work(request, folder).path or any(
            path.read_text("utf-8", "replace") != files[path.name] for path in earlier
        ):
            raise UsageError(f"{folder.path} holds another run or cell. Choose another --save.")
        if options.dry_run is not None:
            return folder.log.say(f"Dry run; nothing was written. genotype = {cells.text()}")
        traits = _traits(request)
        as_searched = cast(ResolvedSearch, resolve(request, world.size, traits))
        lines = closing_lines(cells, as_searched, traits, folder.path)
        folder.open(options, Progress(), [], publish=True, results=lambda _: files)
        note_change()
        words = f"Drew a random cell from --seed {options.seed}."
        folder.end("finished", "a random cell was drawn", words, lines, Progress())
