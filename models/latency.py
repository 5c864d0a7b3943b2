"""Measures inference latency as in deployment: one image, in onnxruntime, on one CPU core."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.exporting import export_program, require_onnx, to_onnx
from hvdarts.models.files.storage import onnx_session
from hvdarts.models.networks import Network

LATENCY_CONDITIONS = "for one image in fp32, in onnxruntime on one CPU core"
# A timing has ROUNDS rounds. It counts if its AGREEING fastest rounds lie within TOLERANCE.
ROUNDS, AGREEING, TOLERANCE = 10, 3, 0.1
ATTEMPTS = 5


class UnrepeatableTiming(ModelError):
    """Raised when repeated timings of one network disagree."""


def _time_round(run: Callable[[], object], seconds: float) -> float:
    """Call `run` for about `seconds` of this thread's CPU time, and return the seconds per call.

    CPU time leaves out the time in which other programs have the core.
    """
    # Warm up until the clock ticks. On some systems it does so only every 10 ms.
    before = started = time.thread_time()
    while started == before:
        run()
        started = time.thread_time()
    calls, elapsed = 0, 0.0
    while elapsed < seconds:
        run()
        calls, elapsed = calls + 1, time.thread_time() - started
    return elapsed / calls


def _time_model(model: bytes, seconds: float, name: str) -> float:
    """Run an ONNX model repeatedly for about `seconds`, and return its latency in milliseconds.

    Raise an UnrepeatableTiming, which calls the model `name`, if the timings keep disagreeing.
    """
    # With one thread, onnxruntime computes in the thread that calls it.
    session, rng = onnx_session(model, threads=1), np.random.default_rng(0)
    shapes = {x.name: [n if type(n) is int else 1 for n in x.shape] for x in session.get_inputs()}
    inputs = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    run = partial(session.run, None, inputs)
    for _ in range(ATTEMPTS):
        times = sorted(1000 * _time_round(run, seconds / ROUNDS) for _ in range(ROUNDS))
        if times[AGREEING - 1] <= (1 + TOLERANCE) * times[0]:
            return times[0]  # Other work on the machine can only add time.
    raise UnrepeatableTiming(
        f"The latency of {name} does not repeat: it was between {times[0]:.3g} and "
        f"{times[-1]:.3g} ms. Run the same command again when the machine is less busy, or leave "
        "out --latency or --max-latency."
    )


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

    The network is converted to ONNX, with its weights, in the same way as by `hvdarts export`.
    """
    name = network.spec.name
    model = _export_to_onnx(name, lambda: export_program(network), ["images"], ["logits"])
    return measure_onnx_latency(model.SerializeToString(), name)


def measure_onnx_latency(model: bytes, name: str) -> float:
    """Return the latency in milliseconds of a serialised ONNX model, which messages call `name`."""
    return _time_model(model, 1.0, name)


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
    subgraphs = (extract([x], [y]).SerializeToString() for x, y in pairs)
    return [_time_model(subgraph, 0.05, "a candidate operation") for subgraph in subgraphs]
