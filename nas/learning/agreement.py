"""Checks that all ranks hold the same α and the same search space."""

from collections.abc import Mapping
from typing import Any

import torch

from hvdarts.exchange.world import World
from hvdarts.models.ops.fingerprints import digest
from hvdarts.runtime.exits import SharedError

TOP1_CALLS = "the calls of judge.top1"


class AgreementError(SharedError):
    """Raised on all ranks by `require_agreement`."""


def require_agreement(
    world: World, method_name: str, values: Mapping[str, Any], error: str | None = None
) -> None:
    """Raise an error on all ranks unless each has the same `values`, and none has an `error`.

    The keys of `values` describe them to the user. All ranks must call this together. If they
    agree, it costs one collective of 8 bytes.
    """
    digests = {name: digest(value) for name, value in values.items()}
    summary = int.from_bytes(digest((digests, error)), signed=True)
    if len(world.stack(torch.tensor([summary])).unique()) == 1 and error is None:
        return
    all_digests, errors = zip(*world.gather((digests, error)), strict=True)
    for rank, text in enumerate(errors):
        if text is not None:
            raise AgreementError(text if all(errors) else f"On rank {rank}: {text}")
    first = all_digests[0]
    rank, other = next((i, theirs) for i, theirs in enumerate(all_digests) if theirs != first)
    names = [name for name in first | other if first.get(name) != other.get(name)]
    # If only one rank has called `judge.top1`, the ranks have compared unrelated values.
    name = TOP1_CALLS if TOP1_CALLS in names else names[0]
    raise AgreementError(
        f"--method {method_name}: ranks 0 and {rank} disagree on {name}. A method must compute the "
        "same on every rank, so it must not depend on the rank, the clock, a local file, one "
        "rank's images, or the order of a set of strings."
    )
