"""Measures inference latency as in deployment: one image, in onnxruntime, on one CPU core."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.exporting import export_program, require_onnx, to_onnx
from hvdarts.models.files.storage import onnx_session
from hvdarts.models.networks import Network

LATENCY_CONDITIONS = "for one image in fp32, in onnxruntime on one CPU core"
ROUNDS, MIN_RUNS_PER_ROUND = 5, 3


class UnrepeatableTiming(ModelError):
    """Raised when repeated timings of one network disagree."""


def _time_model(model: Any, seconds: float) -> float:
    """Run an ONNX model repeatedly for about `seconds`, and return its latency in milliseconds."""
    session, rng = onnx_session(model.SerializeToString(), threads=1), np.random.default_rng(0)
    shapes = {x.name: [n if type(n) is int else 1 for n in x.shape] for x in session.get_inputs()}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def one_round() -> float:
        times: list[float] = []
        while len(times) < MIN_RUNS_PER_ROUND or sum(times) < seconds / ROUNDS:
            started = time.perf_counter()
            session.run(None, inputs)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    # Take the lowest median, because other work on the machine can only add time.
    return 1000 * min(one_round() for _ in range(ROUNDS))


def _export_to_onnx(
    name: str, program: Callable[[], Any], inputs: list[str], outputs: list[str]
) -> Any:
    """Convert the torch.export program that `program()` returns to an ONNX model.

    `inputs` and `outputs` are the names to give the model's tensors. `name` identifies the model in
    error messages.
    """
    require_onnx("Measuring latency")
    try:
        return to_onnx(program(), inputs, outputs).model_proto
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Latency is measured in ONNX, and torch cannot export {name} ({cause}). An operation "
            "must not branch on a tensor's values, or fix the batch size."
        ) from None


def measure_latency(network: Network) -> float:
    """Return a network's latency in milliseconds for one image, in onnxruntime on one CPU core.

    The network is converted to ONNX in the same way as by `hvdarts export`.
    """
    model = _export_to_onnx(
        network.spec.name, lambda: export_program(network), ["images"], ["logits"]
    )
    return _time_model(model, seconds=1.0)


class _ParallelModules(nn.ModuleList):
    """A list of modules that applies module i to input i, so that all export as a single graph."""

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [module(x) for module, x in zip(self, inputs, strict=True)]


def measure_module_latencies(parts: Sequence[tuple[nn.Module, Tensor]]) -> list[float]:
    """Return the latency in milliseconds of each (module, example input) pair.

    The modules are exported to ONNX together, as one graph. Each module's subgraph is then timed on
    its own.
    """
    if not parts:
        return []
    modules, examples = zip(*parts, strict=True)
    inputs, outputs = ([f"{side}{i}" for i in range(len(parts))] for side in ("in", "out"))
    combined = _ParallelModules(modules).eval().requires_grad_(False)
    model = _export_to_onnx(
        "the candidates", lambda: torch.export.export(combined, (list(examples),)), inputs, outputs
    )
    from onnx.utils import Extractor

    pairs, extract = zip(inputs, outputs, strict=True), Extractor(model).extract_model
    return [_time_model(extract([x], [y]), seconds=0.05) for x, y in pairs]
