"""Sets the look of all figures, and turns a figure into a PDF or SVG file."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMN_WIDTH = 3.25  # In inches: one column of a two-column paper.
# Okabe and Ito's palette for the colour-blind, without its yellow, which is too pale for a line.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Markers and dashes tell lines apart in grey. No two of the first 280 styles are the same.
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2)))
_SETTINGS: dict[Any, Any] = {
    "font.family": ["serif", "DejaVu Sans"],
    "font.serif": ["STIXGeneral", "Times New Roman", "Times", "Liberation Serif"],
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.labelspacing": 0.25,
    "legend.columnspacing": 1,
    "text.parse_math": False,  # A row's name may contain $.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",  # Text stays text.
    "svg.hashsalt": "hvdarts",
}
# Without a date, the same results give the same bytes.
_METADATA = {
    "pdf": {"CreationDate": None},
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
}
Drawing = Callable[["Figure"], None]  # Sets the size of an empty figure, and draws in it.


def line_style(index: int) -> dict[str, Any]:
    """Return the colour, marker and dashes of the line numbered `index`."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
    }


@contextmanager
def _figure() -> Iterator["Figure"]:
    """Yield an empty figure in our style, whatever the user's matplotlibrc says."""
    # Imported here because matplotlib is slow to load, and most tables need no figure.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # An SVG viewer may have the glyph.
        yield Figure()


def render(drawing: Drawing, *formats: str) -> list[bytes]:
    """Draw a figure, and return it in each of `formats`: "pdf" or "svg"."""
    files = [io.BytesIO() for _ in formats]
    with _figure() as figure:
        drawing(figure)
        for file, file_format in zip(files, formats, strict=True):
            figure.savefig(file, format=file_format, metadata=_METADATA[file_format])
            figure.set_layout_engine("none")  # The next format keeps this layout.
    return [file.getvalue() for file in files]


def to_svg(drawing: Drawing) -> str:
    """Return a figure as an <svg> element, which is valid both as a file and inside a page."""
    text = render(drawing, "svg")[0].decode()
    return text[text.index("<svg") :]
