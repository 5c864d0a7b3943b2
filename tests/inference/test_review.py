"""Tests of `infer.py --data DIR --output review.html`, and of the same review as CSV."""

import base64
import csv
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hvdarts import infer
from hvdarts.inference.evaluation import Score
from hvdarts.inference.predictions import Predictions
from hvdarts.inference.review import review_page, write_review_table
from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.models import load_network
from tests.inference.test_inference import logits_for
from tests.support import as_args, error_message_of

HOSTILE = "=<img src=x onerror=alert(1)>&amp;"


class Page(HTMLParser):
    """The tags, embedded images and texts of an HTML page."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            encoded = dict(attributes)["src"].removeprefix("data:image/jpeg;base64,")
            self.images.append(Image.open(io.BytesIO(base64.b64decode(encoded, validate=True))))

    def handle_data(self, text):
        self.texts.append(text)


def test_review_finds_a_wrong_label_on_one_and_two_ranks(two_ranks, trained, photos, capsys):
    data = Path(shutil.copytree(photos, "data"))
    mislabelled = (data / "val/bee/00.jpg").rename(data / f"val/ant/{HOSTILE}.jpg")
    (data / "val/cow/broken.jpg").write_text("no")
    flags = ["--checkpoint", trained, "--data", data, "--max-damaged", 10, "--no-cuda", "--output"]
    for name in ("one.csv", "one.html", "one.html"):
        assert infer.main(as_args(*flags, name)) == 0
    assert two_ranks([["infer", *flags, "two.csv"]])[0] == [None]
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()

    with open("one.csv", newline="") as file:
        rows = {Path(row.pop("path")): row for row in csv.DictReader(file)}
    assert rows.keys() == set(data.glob("val/*/*"))
    assert list(rows.pop(data / "val/cow/broken.jpg").values()) == ["cow", "", ""]
    confidences, guesses = logits_for(load_network(trained), rows).softmax(1).max(1)
    for (path, row), confidence, guess in zip(rows.items(), confidences, guesses, strict=True):
        assert (row["label"], row["prediction"]) == (path.parent.name, ("ant", "bee", "cow")[guess])
        assert float(row["confidence"]) == pytest.approx(float(confidence), abs=1e-4)

    page = Page(Path("one.html").read_text())
    wrong = [path for path, row in rows.items() if row["label"] != row["prediction"]]
    wrong.sort(key=lambda path: -float(rows[path]["confidence"]))
    assert mislabelled in wrong and len(page.images) == len(wrong) and "script" not in page.tags
    assert [Path(text) for text in page.texts if text.endswith(".jpg")] == wrong
    Path("mine.html").write_text("mine")
    assert "--overwrite" in error_message_of(capsys, infer.main, *flags, "mine.html")


def test_page_stays_small_and_class_names_stay_text():
    count, classes, rng = 50_000, 20_000, np.random.default_rng(0)
    names = [f"{HOSTILE}{i}" for i in range(classes)]
    labels = np.arange(count) % classes
    noise = np.broadcast_to(rng.integers(0, 256, (300, 300, 3), np.uint8), (count, 300, 300, 3))
    files = NameList.from_strings(f"={i}" for i in range(count))
    source = ImageSource(files, names, labels, ArrayStore(noise))
    predictions = Predictions(names, labels, (labels + 1) % classes, rng.random(count))
    text = review_page(HOSTILE, Score(0, 0, 1, count, 0), predictions, source, exif=True)
    page = Page(text)
    assert len(text) < 1e6 and {image.size for image in page.images} == {(160, 160)}
    assert len(page.images) == 48 and {HOSTILE, names[0]} <= set(page.texts)
    table = io.BytesIO()
    write_review_table(table, predictions, source)
    assert table.getvalue().decode().splitlines()[1].startswith(f"./=0,'{names[0]},'{names[1]},")
