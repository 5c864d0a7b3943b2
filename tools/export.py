"""Export a checkpoint's network to a file that can be used without hvdarts.

    hvdarts export runs/x/model_best.pth.tar --output model.onnx

The exported model accepts any batch size. Its class names and preprocessing are stored as JSON
under the metadata key "hvdarts". The file is kept only if its logits match the checkpoint's.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from hvdarts.config.options import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from hvdarts.inference.trained_model import TrainedModel, read_trained_model
from hvdarts.models.exporting import LogitsOnly, export_program, require_onnx, to_onnx
from hvdarts.models.files.loading import load_network, split_key
from hvdarts.models.files.storage import FORMAT_VERSION, METADATA_KEY, onnx_session
from hvdarts.models.folding import without_auxiliary_head
from hvdarts.models.half_precision import halve_onnx_weights, to_half_if_safe
from hvdarts.models.networks import Network
from hvdarts.models.ops.user_operation import describe_error
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import explain_error, parse_flags, run_command
from hvdarts.utils.errors import UsageError, printable
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

# The largest error in the logits, relative to their size where that is above 1.
TOLERANCE, FP16_TOLERANCE = 1e-4, 2e-2
Runner = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    output: str | None = option(None, "Ends in .onnx, .pt2 or .safetensors.", metavar="FILE")
    overwrite: bool = option(False, OVERWRITE_HELP)
    fp16: bool = option(False, "Store the weights in half the space, and still compute in fp32.")
    arch: str | None = option(None, "The cell, for a checkpoint from another program.")
    operations: str | None = option(
        None, "The network's user-defined operations.", metavar="FILE.py"
    )
    accept_changed_code: bool = option(False, "Use --operations although it has changed.")
    image_size: int | None = option(
        None, "Default: the checkpoint's.", min=MIN_IMAGE_SIZE, max=MAX_IMAGE_SIZE
    )
    mean: tuple[float, ...] = option((), "The RGB mean for normalising. Default: the checkpoint's.")
    std: tuple[float, ...] = option((), "The RGB standard deviation, likewise.", above=0)


def write_onnx(network: Network, description: str, path: Path, fp16: bool) -> Runner:
    """Write `network` as ONNX with a dynamic batch size; return a function that runs the file.

    `description` is JSON that is stored in the file's metadata.
    """
    require_onnx("ONNX export")
    exported = to_onnx(export_program(network), ["images"], ["logits"])
    model: Any = exported.model
    model.metadata_props[METADATA_KEY] = description
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with paths of this machine.
    proto = exported.model_proto
    if fp16:
        halve_onnx_weights(proto.graph)
    path.write_bytes(proto.SerializeToString())
    session = onnx_session(path.read_bytes())
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def write_pt2(network: Network, description: str, path: Path, fp16: bool) -> Runner:
    """Save `network` to `path` with torch.export; return the module loaded back from that file."""
    program = export_program(network, fp16)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path, extra_files={METADATA_KEY: description})
    return torch.export.load(path).module()


def write_safetensors(network: Network, description: str, path: Path, fp16: bool) -> Runner:
    """Write the weights as a safetensors file, and return the network loaded back from the file.

    BatchNorm is not folded into the convolutions, so that the file can also be fine-tuned.
    """
    state = without_auxiliary_head(network).state_dict()
    if fp16:
        state = {key: to_half_if_safe(value) for key, value in state.items()}
    state = {key: value.contiguous() for key, value in state.items()}
    path.write_bytes(save(state, {METADATA_KEY: description}))  # save_file would ignore the umask.
    operations = network.spec.operations
    return LogitsOnly(load_network(path, None, operations.path if operations else None))


WRITERS = {".onnx": write_onnx, ".pt2": write_pt2, ".safetensors": write_safetensors}


def export_metadata(trained: TrainedModel) -> str:
    """Return JSON that describes a trained model, to be stored in the exported file.

    It has the architecture, the class names, the preprocessing and how the model was trained. Local
    file paths are left out, since an exported model is given to other people.
    """
    provenance = trained.stored.provenance
    reading = provenance.splits.reading | {
        "classes": provenance.splits.classes and str(len(trained.classes))
    }
    provenance = replace(
        provenance,
        cell_origin={key: value for key, value in provenance.cell_origin.items() if key != "file"},
        splits=replace(provenance.splits, reading=provenance.splits.reading and reading),
    )
    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            **replace(trained.stored.spec, auxiliary=False).to_content(),
            "classes": trained.classes,
            "labels": trained.labels,
            "preprocessing": asdict(trained.preprocessing),
            "listed_classes": trained.stored.listed_classes,
            "provenance": provenance.to_dict(),
        }
    )


@torch.no_grad()
def largest_difference(network: Network, exported: Runner) -> float:
    """Return the largest relative difference between the logits of `network` and of `exported`.

    Both models are run on the same random images.
    """
    size, generator = network.spec.image_size, torch.Generator().manual_seed(0)
    differences = []
    for batch in (1, 3):
        images = torch.randn(batch, 3, size, size, generator=generator)
        torch.manual_seed(0)  # A network that adds noise must get the same noise both times.
        expected = network(images)[0]
        torch.manual_seed(0)
        differences.append(
            (exported(images) - expected).abs().max() / expected.abs().max().clamp(min=1)
        )
    return float(torch.stack(differences).max())


def _write(network: Network, description: str, path: Path, fp16: bool) -> Runner:
    """Export `network` to `path`, and return a function that runs the exported model on images.

    The suffix of `path` selects the format. If torch cannot trace a user-defined operation, raise a
    UsageError that says what to change.
    """
    try:
        return WRITERS[path.suffix](network, description, path, fp16)
    except Exception as error:
        operations = network.spec.operations
        if not operations or isinstance(error, OSError) or explain_error(error):
            raise
        raise UsageError(
            f"torch cannot export the operations of --operations {operations.path} as "
            f"{path.suffix}: {describe_error(error, Path(str(operations.path)))}. They must not "
            "branch on a tensor's values or fix the batch size (write x.size(0), not len(x)). A "
            ".safetensors file takes any operation."
        ) from None


def export(checkpoint: str, output: Path, options: ExportOptions) -> None:
    """Export a checkpoint's network to `output`, as ONNX, torch.export or safetensors.

    If the exported model's logits differ from the checkpoint's, write nothing and raise a
    UsageError.
    """
    inputs = (split_key(checkpoint)[0], options.arch, options.operations)
    file = OutputFile(output, "export", overwrite=options.overwrite, inputs=inputs)
    file.check()
    trained = read_trained_model(
        checkpoint,
        options.arch,
        options.operations,
        options.accept_changed_code,
        image_size=options.image_size,
    )
    trained = trained.with_normalisation(mean=options.mean, std=options.std).with_image_settings(
        options.image_size, None
    )
    for note in trained.notes:
        print(printable(note))
    network = trained.stored.build()
    with file.staged() as partial, warnings.catch_warnings(action="ignore"):
        exported = _write(network, export_metadata(trained), partial, options.fp16)
        difference = largest_difference(network, exported)
        if not difference <= (FP16_TOLERANCE if options.fp16 else TOLERANCE):  # Also true for NaN.
            remedy = "leave out --fp16" if options.fp16 else "try another format"
            message = (
                f"The export's logits differ from those of {checkpoint} by {difference:.2g}, "
                f"so it was not kept. Check that the weights are finite, or {remedy}."
            )
            if network.is_stochastic:
                message += " ONNX cannot repeat an operation that is random in evaluation."
            raise UsageError(message)
    print(
        printable(f"Wrote {output}. At batch sizes 1 and 3 its logits match to {difference:.1g}.")
    )


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(
            OptionParser(ExportOptions, "hvdarts export", __doc__, positional="CHECKPOINT"), argv
        )
        checkpoints, options = flags.pop("words"), ExportOptions(**flags)
        if len(checkpoints) != 1:
            raise UsageError("Give one checkpoint: hvdarts export CHECKPOINT --output model.onnx")
        if options.output is None or Path(options.output).suffix not in WRITERS:
            raise UsageError(f"--output must name a file that ends in {', '.join(WRITERS)}.")
        export(checkpoints[0], Path(options.output), options)

    return run_command(command)
