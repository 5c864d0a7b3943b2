"""Writes a review of a network's predictions on labelled data, as an HTML page or a CSV table."""

import base64
import csv
import html
import io
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from hvdarts.inference.evaluation import Score
from hvdarts.inference.predictions import Predictions
from hvdarts.loaders.batches.worker import DAMAGED_LABEL
from hvdarts.loaders.files.decode import damage_reason, decode
from hvdarts.loaders.files.source import FileStore, ImageSource
from hvdarts.utils.errors import printable
from hvdarts.utils.tables import escape_formula, escape_path

# These limits keep the page under 1 MB on a data set of any size.
MAX_THUMBNAILS, MAX_CLASS_ROWS, THUMBNAIL_PIXELS = 48, 1000, 160
MEMORISED_NOTE = (
    "<p><b>A network memorises the images that it trains on, wrong labels included.</b> Few "
    "mistakes here do not show that the labels are right.</p>"
)
STYLE = """
body { font: 14px/1.4 sans-serif; color: #111; background: #fff; margin: 1.5em; }
p, small { color: #555; }
table { border-collapse: collapse; }
th, td { padding: .3em .8em; text-align: left; overflow-wrap: anywhere; }
td { border-top: 1px solid #ccc; }
th:last-child, td:last-child { text-align: right; font-variant-numeric: tabular-nums; }
.mistakes { display: grid; grid-template-columns: repeat(auto-fill, 160px); gap: 1.2em; }
figure { margin: 0; overflow-wrap: anywhere; }
img { display: block; width: 160px; height: 160px; object-fit: contain; background: #eee; }
"""


def _image_path(source: ImageSource, index: int) -> str:
    """Return the path of an image file, or the image's name inside an archive or an array."""
    name = source.name(index)
    return str(source.store.root / name) if isinstance(source.store, FileStore) else name


def write_review_table(file: BinaryIO, predictions: Predictions, source: ImageSource) -> None:
    """Write each image's path, label, prediction and confidence to `file`, as CSV."""
    names = [escape_formula(name) for name in predictions.class_names]
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(["path", "label", "prediction", "confidence"])
    for index, predicted in enumerate(predictions.predicted):
        guess = ["", ""]
        if predicted != DAMAGED_LABEL:
            guess = [names[predicted], f"{predictions.confidences[index]:.6g}"]
        path = escape_path(_image_path(source, index))
        writer.writerow([path, names[predictions.labels[index]], *guess])
    text.detach()  # Flushes, and leaves `file` open for its owner.


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>\n{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def _thumbnail(source: ImageSource, index: int, exif: bool) -> str:
    """Return an <img> element that embeds a small copy of an image, without its metadata."""
    try:
        image = decode(source.read(index), exif)
    except Exception as error:  # The file may have changed since it was scored.
        return f"<p>Cannot be read: {_escape(damage_reason(error))}</p>"
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.info.clear()
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'


def _mistakes_section(predictions: Predictions, source: ImageSource, exif: bool) -> list[str]:
    mistakes, names = predictions.most_confident_mistakes(), predictions.class_names
    if not len(mistakes):
        return ["<p>The network made no mistake on these images.</p>"]
    figures = [
        f"<figure>{_thumbnail(source, index, exif)}<figcaption>"
        f"Label: <b>{_escape(names[predictions.labels[index]])}</b><br>"
        f"Predicted: <b>{_escape(names[predictions.predicted[index]])}</b>, "
        f"{predictions.confidences[index]:.1%}<br>"
        f"<small>{_escape(_image_path(source, index))}</small></figcaption></figure>"
        for index in mistakes[:MAX_THUMBNAILS].tolist()
    ]
    return [
        "<h2>The most confident mistakes</h2>",
        f"<p>{len(figures):,} of {len(mistakes):,} mistakes are shown. Check their labels: a "
        "confident mistake is often a wrongly labelled image.</p>",
        '<div class="mistakes">',
        *figures,
        "</div>",
    ]


def review_page(
    title: str,
    score: Score,
    predictions: Predictions,
    source: ImageSource,
    exif: bool,
    is_training_split: bool = False,
) -> str:
    """Return one HTML page with per-class scores, confusions and the most confident mistakes.

    The page has no script, and loads no other file. `exif` says whether to rotate the thumbnails.
    """
    report = predictions.per_class_report()
    classes = sorted(report["per_class"], key=lambda row: row["top1"])
    class_rows = [
        (row["label"], f"{row['images']:,}", f"{row['top1']:.1f}%")
        for row in classes[:MAX_CLASS_ROWS]
    ]
    confusions = [(r["label"], r["taken_for"], f"{r['images']:,}") for r in report["confused"]]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{_escape(title)}</title>\n<style>{STYLE}</style>",
        f"<h1>{_escape(title)}</h1>\n<p>Score: {_escape(str(score))}.</p>",
        *([MEMORISED_NOTE] if is_training_split else []),
        *_mistakes_section(predictions, source, exif),
    ]
    if confusions:
        parts += ["<h2>The commonest confusions</h2>"]
        parts += [_table(("Label", "Predicted", "Images"), confusions)]
    parts += [
        "<h2>Classes</h2>",
        f"<p>{len(class_rows):,} of {len(classes):,} classes with images in this split are "
        "shown, the worst first.</p>",
        _table(("Class", "Images", "Top-1"), class_rows),
    ]
    return "\n".join(parts) + "\n</html>\n"
