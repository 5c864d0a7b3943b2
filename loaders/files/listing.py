"""Lists the image files in folders."""

import os
from pathlib import Path

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import NameList
from hvdarts.models.errors import WarningText
from hvdarts.utils.errors import join_first

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
)


def is_clutter(name: str) -> bool:
    """Return whether `name` is a hidden file or a system folder, such as .DS_Store or __MACOSX."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not is_clutter(name)


def without_image_suffix(name: str) -> str:
    """Return `name` without its extension, if that is an image's."""
    return name.rpartition(".")[0] if is_image(name) else name


def list_folder(folder: Path) -> list[bytes]:
    """List `folder`, and return three byte strings of sorted, zero-terminated names.

    The first string names the images, and the second the subfolders. The third names those "images"
    that are not regular files, such as a named pipe called a.jpg.
    """
    images, folders, special = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            has_image_name = is_image(entry.name)
            # Judging links by name alone saves a look-up for each file of a linked data set.
            if has_image_name and (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                images.append(entry.name)
            elif has_image_name and not entry.is_dir():
                images.append(entry.name)
                special.append(entry.name)
            elif not is_clutter(entry.name) and entry.is_dir():
                folders.append(entry.name)
    return [NameList.from_strings(sorted(names)).block for names in (images, folders, special)]


def decode_names(block: bytes) -> list[str]:
    """Split a byte string of zero-terminated file names into a list of names."""
    return os.fsdecode(block).split("\0")[:-1]


def subfolders(folder: Path, index: ListingIndex) -> list[str]:
    return decode_names(index.lookup(folder, list_folder)[1])


def list_images_recursively(
    folder: Path,
    prefix: str,
    index: ListingIndex,
    left_out: list[Path] | None = None,
    ancestors: tuple[str, ...] = (),
) -> bytes:
    """Return the relative paths of all images below `folder`, zero-terminated and concatenated.

    Each path starts with `prefix`. If the caller passes a list as `left_out`, special files with
    image names (such as a named pipe a.jpg) go into that list and not into the result.
    """
    images, folders, *rest = index.lookup(folder, list_folder)
    special = set(decode_names(b"".join(rest)))
    if left_out is not None and special:
        left_out += [folder / name for name in special]
        images = NameList.from_strings(
            name for name in decode_names(images) if name not in special
        ).block
    start = os.fsencode(prefix)
    blocks = [start + images[:-1].replace(b"\0", b"\0" + start) + b"\0"] if images else []
    if folders:
        ancestors = (*ancestors, os.path.realpath(folder))
    for name in decode_names(folders):
        if os.path.realpath(folder / name) not in ancestors:  # Skip links that form a cycle.
            blocks.append(
                list_images_recursively(
                    folder / name, f"{prefix}{name}/", index, left_out, ancestors
                )
            )
    return b"".join(blocks)


def special_file_warnings(left_out: list[Path]) -> list[str]:
    """Return a list with one warning that the files in `left_out` were skipped, or [] if none.

    `left_out` holds paths that are named like images but are not regular files.
    """
    if not left_out:
        return []
    return [
        WarningText(
            f"these are not regular files, and are left out: {join_first(sorted(left_out))}"
        )
    ]


def has_images(folder: Path, index: ListingIndex, depth: int = 6) -> bool:
    """Return whether there is an image in `folder`, or up to `depth` levels below it."""
    images, folders = index.lookup(folder, list_folder)[:2]
    inner = decode_names(folders) if depth else []
    return bool(images) or any(has_images(folder / name, index, depth - 1) for name in inner)
