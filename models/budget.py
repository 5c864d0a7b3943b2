"""Compares a trained network with the budget of the search that found its cell.

A search stores its budget as a dict under "budget" in genotype.json, and a training run copies that
dict into `Provenance.cell_origin`. The dict holds the limits, by their options' names, and the
`NETWORK_FIELDS` of the network that the search counted them for.
"""

from typing import Any

from hvdarts.models.cost import NetworkCost
from hvdarts.models.spec import NetworkSpec

PARAMETERS, MULT_ADDS, LATENCY = "max_params", "max_mult_adds", "max_latency"
SIZE_FIELDS = ("init_channels", "layers", "image_size", "classes")
NETWORK_FIELDS = ("network", *SIZE_FIELDS)


def budget_record(limits: dict[str, float], network: NetworkSpec) -> dict[str, Any]:
    """Return the dict that stores a search's `limits`, and the `network` that they are for."""
    return limits | {name: getattr(network, name) for name in NETWORK_FIELDS}


def budget_excesses(cell_origin: dict[str, Any], spec: NetworkSpec, cost: NetworkCost) -> list[str]:
    """Return a phrase for each limit of the cell's search that the network `spec` breaks.

    A latency holds only for the machine that measured it, so it is not measured again. A network
    with another stem than the timed one, or a larger size, is reported as possibly too slow.
    """
    budget = cell_origin.get("budget", {})
    numbers = {name: value for name, value in budget.items() if isinstance(value, int | float)}
    counts = {PARAMETERS: (cost.parameters, "parameters"), MULT_ADDS: (cost.mult_adds, "mult-adds")}
    phrases = [
        f"the network is over its search's budget of {numbers[name]:,.0f} {unit}, with {count:,}"
        for name, (count, unit) in counts.items()
        if count > numbers.get(name, count)
    ]
    is_larger = any(getattr(spec, name) > numbers.get(name, 0) for name in SIZE_FIELDS)
    if LATENCY in numbers and (is_larger or spec.network != budget.get("network")):
        timed = ", ".join(f"{name} {budget.get(name)}" for name in NETWORK_FIELDS)
        phrases.append(
            f"the network may be over its search's budget of {numbers[LATENCY]:g} ms, which was "
            f"timed for another network ({timed})"
        )
    return phrases
