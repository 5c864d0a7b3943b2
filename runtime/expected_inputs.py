"""Makes a run that `hvdarts study` starts refuse inputs other than those that the study recorded.

Days can pass between a study's check of its files and the start of a run. So the study passes the
hashes that it recorded to each run, as JSON in $HVDARTS_EXPECTED_INPUTS.
"""

import json
import os

from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.provenance import Provenance, hash_strings
from hvdarts.utils.errors import UsageError

INPUTS_VARIABLE = "HVDARTS_EXPECTED_INPUTS"


def input_hashes(
    provenance: Provenance, operations: str | None, edges: tuple[str, ...]
) -> dict[str, str]:
    """Return a short hash of each input of a run: its data, cell, weights, code and search space.

    `operations` is the path given to --operations. `edges` lists the candidates of each edge of a
    search space, and is empty for a training.
    """
    hashes = provenance.facts() | {"space": f"#{hash_strings([str(edges)])[:8]}"}
    if provenance.data.whole_content:
        hashes["image_bytes"] = f"#{provenance.data.whole_content[:12]}"
    # The provenance has this file's hash only if the cell uses it, which a study cannot foresee.
    file = read_operations(operations)
    if file:
        hashes["operations_file"] = f"#{hash_strings(list(file.code.values()))[:8]}"
    return hashes


def require_expected_inputs(
    provenance: Provenance, operations: str | None, edges: tuple[str, ...]
) -> None:
    """Raise a UsageError if a study started this run, and recorded other inputs than it has."""
    if INPUTS_VARIABLE not in os.environ:
        return
    expected = json.loads(os.environ[INPUTS_VARIABLE])
    changes = [
        f"{name} ({expected[name]} then, {found} now)"
        for name, found in input_hashes(provenance, operations, edges).items()
        if expected.get(name, found) != found
    ]
    if changes:
        raise UsageError(
            f"Its inputs are not those that the study checked: {', '.join(changes)}. Undo that "
            "change, or run the study again to have it checked."
        )
