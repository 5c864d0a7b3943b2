"""Write a checkpoint's network for use without hvdarts.

    hvdarts export runs/x/model_best.pth.tar --output model.onnx

The file takes any batch size, and stores its class names and preprocessing as JSON under the
key "hvdarts". It is run and compared with the original before it is kept.
"""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from hvdarts.inference.trained import Trained, read_trained
from hvdarts.models.exporting import LogitsOnly, as_onnx, program_of, require_onnx
from hvdarts.models.files.loading import load_network, split_key
from hvdarts.models.files.storage import FORMAT_VERSION, METADATA_KEY, onnx_session
from hvdarts.models.folding import without_auxiliary_head
from hvdarts.models.networks import Network
from hvdarts.models.ops.user_operation import failure
from hvdarts.runfolder.outputs import EXPORT
from hvdarts.runfolder.ownership import require_output
from hvdarts.runtime.exits import explain, parse_flags, run_command
from hvdarts.utils.errors import UsageError, printable
from hvdarts.utils.files import writing
from hvdarts.utils.options import Parser, option

TOLERANCE = 1e-4  # On logits, relative to their size where that is above 1.
Runner = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    output: str | None = option(None, "Ends in .onnx, .pt2 or .safetensors.", metavar="FILE")
    arch: str | None = option(None, "The cell, for a checkpoint from another program.")
    operations: str | None = option(None, "The network's own operations.", metavar="FILE.py")
    accept_changed_code: bool = option(False, "Use --operations although it has changed.")
    image_size: int | None = option(None, "Default: the checkpoint's.", least=28, most=4096)
    mean: tuple[float, ...] = option((), "Of red, green and blue. Default: the checkpoint's.")
    std: tuple[float, ...] = option((), "The same for the standard deviation.", above=0)


def write_onnx(network: Network, description: str, path: Path) -> Runner:
    require_onnx("ONNX export")
    exported = as_onnx(program_of(network), ["images"], ["logits"])
    model: Any = exported.model
    model.metadata_props[METADATA_KEY] = description
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in model.graph:
        node.metadata_props.clear()  # Stack traces, with paths of this machine.
    exported.save(path, external_data=False)
    session = onnx_session(path.read_bytes())
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def write_pt2(network: Network, description: str, path: Path) -> Runner:
    program = program_of(network)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path, extra_files={METADATA_KEY: description})
    return torch.export.load(path).module()


def write_safetensors(network: Network, description: str, path: Path) -> Runner:
    """BatchNorm stays as it is, so that the file also serves for fine-tuning."""
    state = without_auxiliary_head(network).state_dict()
    save_file(
        {key: value.contiguous() for key, value in state.items()}, path, {METADATA_KEY: description}
    )
    own = network.spec.operations
    return LogitsOnly(load_network(path, None, own.path if own else None))


WRITERS = {".onnx": write_onnx, ".pt2": write_pt2, ".safetensors": write_safetensors}


def describe(trained: Trained) -> str:
    """With none of this machine's paths, since an export is handed on."""
    known = trained.stored.provenance
    reading = known.splits.reading | {"classes": known.splits.classes and str(len(trained.classes))}
    known = replace(
        known,
        cell_origin={key: value for key, value in known.cell_origin.items() if key != "file"},
        splits=replace(known.splits, reading=known.splits.reading and reading),
    )
    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            **replace(trained.stored.spec, auxiliary=False).to_content(),
            "classes": trained.classes,
            "labels": trained.labels,
            "preprocessing": asdict(trained.preprocessing),
            "listed_classes": trained.stored.listed_classes,
            "provenance": known.to_dict(),
        }
    )


@torch.no_grad()
def largest_difference(network: Network, exported: Runner) -> float:
    size, draws = network.spec.image_size, torch.Generator().manual_seed(0)
    differences = []
    for batch in (1, 3):
        images = torch.randn(batch, 3, size, size, generator=draws)
        torch.manual_seed(0)  # Both get the same draws, where the network has noise.
        expected = network(images)[0]
        torch.manual_seed(0)
        differences.append(
            (exported(images) - expected).abs().max() / expected.abs().max().clamp(min=1)
        )
    return float(torch.stack(differences).max())


def _write(network: Network, description: str, path: Path) -> Runner:
    try:
        return WRITERS[path.suffix](network, description, path)
    except Exception as error:
        if not (own := network.spec.operations) or isinstance(error, OSError) or explain(error):
            raise
        raise UsageError(
            f"torch cannot export the operations of --operations {own.path} as {path.suffix}: "
            f"{failure(error, Path(str(own.path)))}. They must not branch on a tensor's values "
            "or fix the batch size (write x.size(0), not len(x)). A .safetensors file takes any "
            "operation."
        ) from None


def export(checkpoint: str, output: Path, options: ExportOptions) -> None:
    require_output(output, "--output", [str(split_key(checkpoint)[0])], kind=EXPORT)
    trained = read_trained(
        checkpoint, options.arch, options.operations, options.accept_changed_code
    )
    trained = trained.normalised(mean=options.mean, std=options.std).changed(
        options.image_size, None
    )
    spec = replace(trained.stored.spec, image_size=trained.preprocessing.image_size)
    trained = replace(trained, stored=replace(trained.stored, spec=spec))
    for note in trained.notes:
        print(printable(note))
    network = trained.stored.network()
    partial = output.with_name(f".{output.stem}.{os.getpid()}{output.suffix}")
    with writing(output), warnings.catch_warnings(action="ignore"):
        try:
            exported = _write(network, describe(trained), partial)
            if not (difference := largest_difference(network, exported)) <= TOLERANCE:
                raise UsageError(
                    f"The export's logits differ from those of {checkpoint} by {difference:.2g}, "
                    "so it was not kept. Check that the weights are finite, or try another format."
                    + " ONNX cannot repeat an operation that draws at random in evaluation."
                    * network.draws_at_random
                )
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    print(
        printable(f"Wrote {output}. At batch sizes 1 and 3 its logits match to {difference:.1g}.")
    )


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(
            Parser(ExportOptions, "hvdarts export", __doc__, words="CHECKPOINT"), argv
        )
        words, options = flags.pop("words"), ExportOptions(**flags)
        if len(words) != 1:
            raise UsageError("Give one checkpoint: hvdarts export CHECKPOINT --output model.onnx")
        if options.output is None or Path(options.output).suffix not in WRITERS:
            raise UsageError(f"--output must name a file that ends in {', '.join(WRITERS)}.")
        export(words[0], Path(options.output), options)

    return run_command(command)
