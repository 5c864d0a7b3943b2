"""Show a network's size and its cells.

    hvdarts describe DARTS_V2 --output cells.svg
    hvdarts describe search.log --max-mult-adds 600M --latency

The argument, ARCH, is a run folder, a checkpoint, a file from `hvdarts export`, or anything that
train.py's --arch accepts, such as a cell's name.
"""

import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from hvdarts.config.options import CellOptions, NetworkOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.models.budget import MULT_ADDS
from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost, parse_budget
from hvdarts.models.files.loading import StoredNetwork, read_checkpoint
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.genotype.catalog import paper_of
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.models.genotype.wiring import Wiring
from hvdarts.models.latency import LATENCY_CONDITIONS, measure_latency, measure_onnx_latency
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import fit_width
from hvdarts.nas.methods.proxies import PROXIES, PROXY_BATCH_SIZE, sample_proxy_batch
from hvdarts.nas.options import SearchOptions
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runfolder.rotation import LATEST, best_or_latest
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.tools.figures.cells import CELL_TITLES, INPUT_NAMES, cell_picture
from hvdarts.training.start.baseline_options import refuse_cell_options
from hvdarts.utils.errors import UsageError, printable
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

RETIRED = {"--pretrained": "Weights do not change what hvdarts describe shows."}
EXPORT_SUFFIXES = (".onnx", ".pt2")
CIFAR = {"init_channels": 36, "layers": 20, "classes": 10, "image_size": 32}
NB201 = CIFAR | {"network": "cifar", "init_channels": 16, "layers": 15, "auxiliary": False}


@dataclass(frozen=True, kw_only=True)
class DescribeOptions(CellOptions, NetworkOptions):
    classes: int = option(1000, "Outputs of the classifier.", min=1, max=10**6)
    output: str | None = option(None, "Draw the cells in this file.", metavar="FILE.svg")
    overwrite: bool = option(False, OVERWRITE_HELP)
    latency: bool = option(False, "Time one image in onnxruntime, on one core of this machine.")
    proxies: bool = option(False, "Score the untrained network by synflow, NASWOT and its size.")
    data: str | None = option(None, "Images for --proxies. Default: noise.", metavar="DIR")


def _read_stored(arch: str, operations: str | None) -> StoredNetwork | None:
    """Return the network of a training run, checkpoint or export, or None if `arch` is a cell.

    Print any notices from reading it.
    """
    if os.path.isfile(Path(arch, LATEST)) and not os.path.isfile(Path(arch, GENOTYPE_FILE)):
        arch = str(best_or_latest(Path(arch)))
    if not arch.endswith((".pth.tar", ".safetensors", ".pth", ".pt", *EXPORT_SUFFIXES)):
        return None
    stored = read_checkpoint(arch, None, operations, allowed_exports=EXPORT_SUFFIXES)
    for note in stored.notes:
        print(printable(note))
    return stored


def _spec_of_cell(arch: str, operations: str | None, flags: dict[str, Any]) -> NetworkSpec:
    """Return the spec of the network that --arch `arch` builds. Print any notices from reading it.

    `flags` hold size options, such as `layers`, that override the defaults.
    """
    resolved = resolve_arch(arch, operations)
    for note in resolved.notes:
        print(printable(note))
    defaults: dict[str, Any] = {"auxiliary": True}
    if flags.get("network") == "cifar":
        defaults |= CIFAR
    if resolved.cells and resolved.cells.skeleton == "nb201" and flags.get("network") != "imagenet":
        defaults = NB201
    return NetworkSpec(
        kind=resolved.kind,
        name=resolved.name,
        cells=resolved.cells,
        operations=resolved.operations,
        **defaults | flags,
    )


def _cell_table(title: str, wiring: Wiring) -> list[str]:
    """Return the lines of a text table that lists each edge of a cell, and the cell's output."""
    names = {i: f"{i} ({name})" for i, name in enumerate(INPUT_NAMES[-wiring.inputs :])}
    nodes = enumerate(wiring.nodes, wiring.inputs)
    rows = [(state, op, names.get(source, source)) for state, node in nodes for op, source in node]
    table = tabulate(rows, ("Node", "Operation", "Input"), "plain", disable_numparse=True)
    output = f"Output: nodes {', '.join(map(str, wiring.concat))}, concatenated"
    output = output if wiring.inputs == 2 else f"Output: node {wiring.concat[0]}"
    return [f"\n{title}", textwrap.indent(f"{table}\n{output}", "  ")]


def _format_count(count: int) -> str:
    """Format `count` in thousands or millions, such as "12.3K" or "582M"."""
    unit, suffix = (1e6, "M") if count >= 999_500 else (1e3, "K")
    return (
        f"{count / unit:,.0f}{suffix}" if count >= 99.95 * unit else f"{count / unit:.3g}{suffix}"
    )


def _counting_notes(spec: NetworkSpec) -> Iterator[str]:
    """Yield lines of text that say how a network's mult-adds are counted.

    If `spec` is the standard ImageNet network of a published cell, a second line gives the count in
    that cell's paper.
    """
    yield "Counted for one image, in convolutions and linear layers, without the auxiliary head."
    default_spec = NetworkSpec(name=spec.name, cells=spec.cells, auxiliary=spec.auxiliary)
    paper = paper_of(spec.name)
    if spec == default_spec and paper and paper.imagenet_mult_adds:
        reason = "for a network of its own" if paper.own_network else "by its own way of counting"
        yield f"The paper has {paper.imagenet_mult_adds}M, {reason}."


def _proxy_lines(spec: NetworkSpec, data: str | None) -> Iterator[str]:
    """Yield lines of text with the zero-cost proxy scores, such as synflow, of the network `spec`.

    The scores use training images from the folder `data`, or random noise if `data` is None.
    """
    torch.manual_seed(0)
    network, size = build_network(replace(spec, auxiliary=False)), spec.image_size
    images, source = torch.randn(PROXY_BATCH_SIZE, 3, size, size), "noise (--data gives images)"
    if data:
        paths = DataPaths(data, training_only=True)
        recipe = read_recipe("naswot", SearchOptions)
        settings = Preprocessing(
            image_size=size,
            resize=Preprocessing.default_resize(size, spec.network == "cifar"),
            mean=recipe["mean"],
            std=recipe["std"],
        )
        images, _ = sample_proxy_batch(
            open_dataset(paths, paths.index(), task_splitter=lambda dataset: dataset).train,
            settings,
            0,
        )
        source = f"training images of {data}"
    scores = (f"{name} {proxy.score(network, images):.8g}" for name, proxy in PROXIES.items())
    yield f"Proxies: {', '.join(scores)}"
    yield f"  Of an untrained network, from seed 0, on {len(images)} × {source}. Higher is better."


def _latency_line(spec: NetworkSpec, stored: StoredNetwork | None) -> str:
    """Time the network `spec`, with the weights of `stored` if they fit it, and return the line."""
    weights = "its own"
    if stored and stored.onnx and stored.spec == spec:
        latency = measure_onnx_latency(stored.onnx, spec.name)
    elif stored and stored.state and replace(stored.spec, image_size=spec.image_size) == spec:
        latency = measure_latency(stored.with_image_size(spec.image_size).build())
    else:
        weights, latency = "untrained", measure_latency(build_network(spec))
    return f"Latency: {latency:,.3f} ms {LATENCY_CONDITIONS}, with {weights} weights"


def describe(
    spec: NetworkSpec,
    stored: StoredNetwork | None = None,
    latency: bool = False,
    proxies: bool = False,
    data: str | None = None,
) -> str:
    """Return the text that `hvdarts describe` prints: a network's size, cost and cells.

    `stored` is the file that `spec` came from, if it came from one with weights.
    """
    cost, paper = measure_cost(build_network(spec)), paper_of(spec.name)
    lines = [spec.name + (f": {paper.authors} {paper.year}, {paper.title}" if paper else "")]
    shape = f"{spec.summary}, {spec.variant}"
    head = ""
    if cost.auxiliary_parameters:
        head = f", and {cost.auxiliary_parameters:,} in the auxiliary head"
    lines += [
        f"Network: {shape if spec.kind == 'darts' else spec.kind}, "
        f"{spec.image_size} px, {spec.classes:,} classes",
        *(spec.operations.plan_lines() if spec.operations else ()),
        f"Parameters: {cost.parameters:,}{head}",
        f"Mult-adds: {cost.mult_adds:,} ({_format_count(cost.mult_adds)})",
        *(f"  {line}" for line in _counting_notes(spec)),
        *([_latency_line(spec, stored)] if latency else ()),
        *(_proxy_lines(spec, data) if proxies else ()),
    ]
    if spec.cells and spec.cells.skeleton == "nb201":
        lines.append(f"Cell: {spec.cells.text()}")
    for cell_type, wiring in spec.cells.kinds.items() if spec.cells else ():
        lines += _cell_table(CELL_TITLES[cell_type].capitalize(), wiring)
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(
            OptionParser(DescribeOptions, "hvdarts describe", __doc__, RETIRED, positional="ARCH"),
            argv,
        )
        archs = flags.pop("words") + ([flags.pop("arch")] if "arch" in flags else [])
        output, budget = flags.pop("output", None), flags.pop("max_mult_adds", None)
        overwrite = flags.pop("overwrite", False)
        extras = {name: flags.pop(name) for name in ("latency", "proxies", "data") if name in flags}
        if "data" in extras and not extras.get("proxies"):
            raise UsageError("--data is only for --proxies. Add that, or leave it out.")
        if len(archs) != 1:
            raise UsageError("Give one cell, as in: hvdarts describe DARTS_V2")
        if budget and "init_channels" in flags:
            raise UsageError("--max-mult-adds picks the width, so leave out --init-channels.")
        arch, operations = archs[0], flags.get("operations")
        sizes = {name: value for name, value in flags.items() if name != "operations"}
        stored = _read_stored(arch, operations)
        spec = replace(stored.spec, **sizes) if stored else _spec_of_cell(arch, operations, sizes)
        refuse_cell_options(spec, flags | ({MULT_ADDS: budget} if budget else {}))
        if output and not (spec.cells and output.endswith(".svg")):
            raise UsageError("--output draws cells: give a cell, and a name that ends in .svg.")
        picture = None
        if output:
            picture = OutputFile(Path(output), "picture", "--output", overwrite, (arch, operations))
            picture.check()
        if budget:
            fitted = fit_width(spec, {MULT_ADDS: parse_budget(budget)})
            spec = replace(spec, init_channels=fitted.width)
            print(f"The widest network within {budget} has --init-channels {spec.init_channels}.")
        print(printable(describe(spec, stored, **extras)))
        if picture and spec.cells:
            picture.write(cell_picture(spec.name, spec.cells))
            print(printable(f"\nWrote {output}."))

    return run_command(command)
