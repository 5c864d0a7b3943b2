"""Speeds up cropping a JPEG by editing its header, so that rows below the crop are not decoded."""

START, END = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME = 0xC0
# Segments that may precede the frame header: tables, the restart interval, comments, and
# application data such as EXIF with its thumbnail.
SKIPPED_SEGMENTS = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
CONTEXT_ROWS = 2  # Chroma is stored at half size, and is interpolated from the rows below.
MIN_SKIPPED_ROWS = 16  # Skipping fewer rows would not pay for copying the file.


def _frame_offset(jpeg: bytes) -> int | None:
    """Return the byte offset of a JPEG's frame header, which holds its width and height.

    Returns None if the file is truncated or is not a baseline JPEG.
    """
    # A truncated file must be decoded in full, so that it is reported as damaged whatever the crop.
    if not (jpeg.startswith(START) and jpeg.endswith(END)):
        return None
    offset = len(START)
    while offset + 9 < len(jpeg) and jpeg[offset] == 0xFF:
        if jpeg[offset + 1] == BASELINE_FRAME:
            return offset
        if jpeg[offset + 1] not in SKIPPED_SEGMENTS:
            return None
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
    return None


def frame_size(jpeg: bytes) -> tuple[int, int] | None:
    """Return the width and height of a baseline JPEG, or None for any other file.

    This is much faster than letting Pillow parse the header.
    """
    start = _frame_offset(jpeg)
    if start is None:
        return None
    return int.from_bytes(jpeg[start + 7 : start + 9]), int.from_bytes(jpeg[start + 5 : start + 7])


def keep_top_rows(jpeg: bytes, rows: int) -> bytes | None:
    """Return a copy of a JPEG whose header claims a smaller height, so that decoding stops early.

    The first `rows` pixel rows decode as before. Returns None if the file is not a baseline JPEG,
    or if the copy would save decoding fewer than 16 rows.
    """
    start, height = _frame_offset(jpeg), rows + CONTEXT_ROWS
    if start is None or height + MIN_SKIPPED_ROWS > int.from_bytes(jpeg[start + 5 : start + 7]):
        return None
    return b"".join((jpeg[: start + 5], height.to_bytes(2), memoryview(jpeg)[start + 7 :]))
