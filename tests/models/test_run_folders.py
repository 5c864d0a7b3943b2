"""Tests of giving a search's or a training run's folder to --arch."""

import json
from pathlib import Path

import pytest

from hvdarts import genotypes
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.provenance import Provenance
from tests.support import TINY, checkpoint, train_in_process

FACTS = {"recipe": "darts", "seed": 3, "epoch": 2, "epochs": 50}


def search(folder="search (1)", **changes):
    """Write a search folder that holds only a genotype.json, and return its name."""
    Path(folder).mkdir(exist_ok=True)
    cell = {key: list(value) for key, value in genotypes.PDARTS._asdict().items()}
    Path(folder, "genotype.json").write_text(json.dumps(cell | {"version": 1} | FACTS | changes))
    return folder


def test_run_trains_the_cell_of_a_search_folder_and_records_its_origin(photos, capsys):
    for steps in (1, 2):
        train_in_process(
            *TINY, "--arch", search(), "--data", photos, "--max-steps", steps, "--save", "r"
        )
    output, saved = "".join(capsys.readouterr()), checkpoint("r")
    assert "from search (1)/genotype.json (recipe darts, seed 3, epoch 2)" in output
    assert "2 of its 50 epochs" in output
    assert saved["network"]["cells"]["normal"] == list(genotypes.PDARTS.normal)
    assert saved["cell_origin"] == {"file": "search (1)/genotype.json"} | FACTS
    assert resolve_arch("r").name == "PDARTS"


def test_finished_search_warns_only_if_its_images_or_its_operations_file_are_unknown():
    assert "too old to record which images" in resolve_arch(search(epoch=50)).notes[-1]
    assert "warning" not in str(
        resolve_arch(search(epoch=50, provenance=Provenance().to_dict())).notes
    )
    assert "Add --operations o.py" in resolve_arch(search(epoch=50, operations="o.py")).notes[-1]


def test_a_folder_without_a_cell_is_refused():
    with pytest.raises(ModelError, match="Upgrade"):
        resolve_arch(search("s", version=2))
    Path("s/genotype.json").write_text('{"normal": [')
    with pytest.raises(ModelError, match=r"--arch s: its genotype\.json is damaged"):
        resolve_arch("s")
    Path("s/genotype.json").unlink()
    with pytest.raises(ModelError, match=r"--arch s: the folder has no genotype\.json"):
        resolve_arch("s")
