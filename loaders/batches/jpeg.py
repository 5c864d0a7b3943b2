"""Spare the decoder the rows of a JPEG that lie below a crop."""

START, END = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME = 0xC0
# Tables, the restart interval, comments, and application data such as EXIF with its thumbnail.
SKIPPED = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
CONTEXT_ROWS = 2  # Colour is stored at half size, and a row's is blended with the next one's.
LEAST_SAVING = 16  # Fewer rows do not pay for copying the file.


def _frame_at(jpeg: bytes) -> int | None:
    """None for all but a whole baseline JPEG, so that a cut one is found whatever the crop."""
    if not (jpeg.startswith(START) and jpeg.endswith(END)):
        return None
    at = len(START)
    while at + 9 < len(jpeg) and jpeg[at] == 0xFF:
        if jpeg[at + 1] == BASELINE_FRAME:
            return at
        if jpeg[at + 1] not in SKIPPED:
            return None
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return None


def frame_size(jpeg: bytes) -> tuple[int, int] | None:
    """The width and height, for far less than Pillow takes to parse the header."""
    if (at := _frame_at(jpeg)) is None:
        return None
    return int.from_bytes(jpeg[at + 7 : at + 9]), int.from_bytes(jpeg[at + 5 : at + 7])


def top_rows(jpeg: bytes, rows: int) -> bytes | None:
    """The file with a lower height in its header; its first `rows` rows decode as before."""
    at, height = _frame_at(jpeg), rows + CONTEXT_ROWS
    if at is None or height + LEAST_SAVING > int.from_bytes(jpeg[at + 5 : at + 7]):
        return None
    return b"".join((jpeg[: at + 5], height.to_bytes(2), memoryview(jpeg)[at + 7 :]))
