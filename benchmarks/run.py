"""Compare the speed and memory of hvdarts with plain PyTorch and other libraries.

    python benchmarks/run.py --data photos --json results.json

The contenders (the implementations being compared) are timed in turns, over several rounds. The
network is DARTS_V2 at width 48, 14 cells and 224 px. docs/performance.md explains the results.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Counting GPUs must not prevent a fork.

import torch

from hvdarts.benchmarks import loading, search, steps
from hvdarts.benchmarks.launching import (
    HAS_HOROVOD,
    describe_cpu,
    horovodrun,
    json_rows,
    results_file,
    torchrun,
)
from hvdarts.benchmarks.photos import write_photos
from hvdarts.benchmarks.timing import (
    Contender,
    Samples,
    call_in_child,
    median_and_range,
    ratios,
    time_in_turns,
)
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.tools.pack import PackOptions, pack
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import OptionParser, option

ARCH = "DARTS_V2"
CONTENDERS = ROOT / "benchmarks/ranks/contenders.py"
PARTS = ("load", "step", "cells", "memory", "infer", "search", "exchange", "torchrun", "end_to_end")
KERNEL_VARIANTS: dict[str, dict[str, Any]] = {
    "torch": {"kernels": "torch"},
    "fused": {"kernels": "fused"},
}
GPU_VARIANTS: dict[str, dict[str, Any]] = {
    "fp32_eager": {"kernels": "torch", "precision": "fp32", "cuda_graphs": False},
    "eager": {"kernels": "torch", "cuda_graphs": False},
    "fp16_graphs": {"precision": "fp16"},
    "fp32_graphs": {"precision": "fp32"},
}
# Each reported ratio, with the measurements that are its numerator and denominator.
RATIOS = {
    "load_folder": ("load/folder", "load/plain"),
    "load_pack": ("load/pack", "load/plain"),
    "load_raw": ("load/raw", "load/plain"),
    "load_vs_timm": ("load/folder", "load/timm"),
    "load_folder_no_jitter": ("load/folder_no_jitter", "load/plain_no_jitter"),
    "load_pack_no_jitter": ("load/pack_no_jitter", "load/plain_no_jitter"),
    "load_raw_no_jitter": ("load/raw_no_jitter", "load/plain_no_jitter"),
    "load_vs_timm_no_jitter": ("load/folder_no_jitter", "load/timm_no_jitter"),
    "step": ("step/ours", "step/plain"),
    "step_of_matmul_limit": ("step/ours", "step/matmul_limit"),
    **{
        f"step_{variant}": (f"step/{variant}", "step/plain")
        for variant in (*KERNEL_VARIANTS, *GPU_VARIANTS, "compile")
    },
    "fused_vs_torch": ("step/fused", "step/torch"),
    **{f"step_{cell}": (f"{cell}/ours", f"{cell}/plain") for cell in ("pdarts", "msrdarts")},
    "end_to_end": ("end_to_end/ours", "end_to_end/plain"),
    "exchange_vs_default": ("exchange_ms/default_adds", "exchange_ms/ours_adds"),
    "vs_ddp": ("exchange_ms/ddp_step", "exchange_ms/ours_step"),
    "torchrun_vs_ddp": ("torchrun_ms/ddp_step", "torchrun_ms/ours_step"),
    "saved_memory": ("saved_mb/plain", "saved_mb/ours"),
    "infer": ("infer/ours", "infer/plain"),
    "infer_onnxruntime": ("infer/onnxruntime", "infer/plain"),
    "search_step": ("search/ours", "search/plain"),
    "search_step_gdas": ("search/gdas", "search/ours"),
    "search_step_pruned": ("search/pruned", "search/ours"),
    "search_step_pruned_plain": ("search/pruned", "search/pruned_plain"),
    "search_memory": ("search_mb/plain", "search_mb/ours"),
}


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions:
    data: str | None = option(None, "Photos to make the JPEGs from. Default: noise.", metavar="DIR")
    json: str | None = option(None, "Write all results here.", metavar="FILE")
    overwrite: bool = option(False, OVERWRITE_HELP)
    only: tuple[str, ...] = option(PARTS, "The parts to run.", choices=PARTS, metavar="PART")
    rounds: int = option(
        5, "How often each contender is timed; at most 3 for multi-rank parts.", min=1
    )
    seconds: float = option(2.0, "The minimum duration of each timing.", above=0)
    batch_size: int | None = option(
        None, "Images per step. Default: 16 on a CPU, 128 on a GPU.", min=2
    )
    cuda: bool = option(True, "Use GPUs when there are any.")
    compile: bool = option(False, "Also measure --compile, which takes minutes.")
    brief: bool = option(
        False, "Run one round and short epochs, and skip the step's variants other than --kernels."
    )


class BenchmarkSuite:
    """The benchmarks of run.py, one method each. Every method returns its measurements by name."""

    def __init__(self, settings: BenchmarkOptions, scratch: Path) -> None:
        self.settings, self.scratch = settings, scratch
        self.gpus = torch.cuda.device_count() if settings.cuda else 0
        self.device = torch.device("cuda" if self.gpus else "cpu")
        self.batch = settings.batch_size or (128 if self.gpus else 16)

    def time_in_turns(
        self, contenders: dict[str, Contender], threads: int | None = None
    ) -> Samples:
        return time_in_turns(
            contenders, self.settings.rounds, self.settings.seconds, threads or usable_cores(), 3
        )

    def photos(self, name: str, total: int) -> Path:
        """Write an image folder of `total` training JPEGs, and return its path."""
        mean = write_photos(self.settings.data, self.scratch / name, min(total, 320), total)
        print(f"  {total:,} JPEGs of 500×375, {mean / 1000:.0f} KB on average", flush=True)
        return self.scratch / name

    def run_contender(
        self, count: int, name: str, device_type: str, *arguments: object
    ) -> dict[str, float]:
        """Run the benchmark `name` of ranks/contenders.py on `count` ranks; return its results."""
        output = horovodrun(count, CONTENDERS, name, device_type, *arguments)
        return json.loads(re.findall("RESULT (.*)", output)[0])

    def load(self) -> Samples:
        """Measure the images per second that each data loader delivers on one CPU core."""
        folder = self.photos("load", 320)
        packs = (self.scratch / "pack", self.scratch / "raw")
        for out, raw in zip(packs, (False, True), strict=True):
            pack(str(folder), out, PackOptions(raw=raw, workers=1))
        return self.time_in_turns(loading.contenders(folder, *packs, self.device, self.batch), 1)

    def _steps(
        self, arch: str, prefix: str, variants: dict[str, dict[str, Any]]
    ) -> dict[str, Contender]:
        """Return named functions that each build a training step of the network `arch`, for timing.

        One step uses plain PyTorch. The others use hvdarts, one for each set of train.py options in
        `variants`. The names start with `prefix`, as in "step/plain" and "step/ours".
        """
        arguments = (arch, self.batch, self.device)
        our_steps = {
            f"{prefix}/{name}": partial(steps.our_step, *arguments, **flags)
            for name, flags in variants.items()
        }
        return {f"{prefix}/plain": partial(steps.plain_step, *arguments), **our_steps}

    def step(self) -> Samples:
        """Measure training speed in hvdarts and plain PyTorch: one process, no data loading."""
        variants: dict[str, dict[str, Any]] = {"ours": {}} | (KERNEL_VARIANTS if self.gpus else {})
        if self.settings.brief:
            return self.time_in_turns(self._steps(ARCH, "step", variants))
        if self.gpus:
            variants |= GPU_VARIANTS
        if self.settings.compile:
            variants["compile"] = {"compile": True}
        limit = partial(steps.matmul_limit, ARCH, self.device)
        return self.time_in_turns(
            self._steps(ARCH, "step", variants) | {"step/matmul_limit": limit}
        )

    def cells(self) -> Samples:
        """Measure the training speed of the P-DARTS and MSR-DARTS networks, in images/s."""
        races = (
            self.time_in_turns(self._steps(arch, arch, {"ours": {}}))
            for arch in ("pdarts", "msrdarts")
        )
        return {name: values for samples in races for name, values in samples.items()}

    def memory(self) -> Samples:
        """Measure the activation memory that a training step saves for its backward pass."""
        return call_in_child(partial(steps.saved_megabytes, ARCH))

    def infer(self) -> Samples:
        """Measure inference speed in hvdarts, plain PyTorch and, without a GPU, ONNX Runtime."""
        arguments = (ARCH, self.batch, self.device)
        contenders: dict[str, Contender] = {
            "infer/plain": partial(steps.plain_inference, *arguments),
            "infer/ours": partial(steps.our_inference, *arguments),
        }
        if not self.gpus:
            contenders["infer/onnxruntime"] = partial(steps.onnx_inference, ARCH, self.batch)
        return self.time_in_turns(contenders)

    def search(self) -> Samples:
        """Measure the speed and the activation memory of one step of architecture search."""
        contenders = search.contenders(self.batch, self.device)
        return self.time_in_turns(contenders) | call_in_child(search.saved_megabytes)

    def exchange(self) -> Samples:
        """Time a training step on two ranks with hvdarts, with default Horovod and with DDP."""
        samples: Samples = defaultdict(list)
        for _ in range(min(self.settings.rounds, 3)):
            for name in ("default", "ours", "ddp"):
                result = self.run_contender(
                    2, name, "cuda" if self.gpus > 1 else "cpu", tempfile.mkdtemp(dir=self.scratch)
                )
                samples[f"exchange_ms/{name}_step"].append(1000 * result["with"])
                if "without" in result:
                    samples[f"exchange_ms/{name}_adds"].append(
                        1000 * (result["with"] - result["without"])
                    )
        return samples

    def torchrun(self) -> Samples:
        """Time a training step on two torchrun ranks, once with hvdarts and once with DDP."""
        samples: Samples = defaultdict(list)
        device_type = "cuda" if self.gpus > 1 else "cpu"
        for _ in range(min(self.settings.rounds, 3)):
            output = torchrun(2, CONTENDERS, "ours_and_ddp", device_type, self.scratch)
            for name, seconds in json.loads(re.findall("RESULT (.*)", output)[0]).items():
                samples[f"torchrun_ms/{name}_step"].append(1000 * seconds)
        return samples

    def end_to_end(self) -> Samples:
        """Measure images per second over whole epochs, JPEG loading included.

        hvdarts and the plain PyTorch baseline each train on two ranks if possible, or else on one.
        """
        count = 2 if HAS_HOROVOD and self.gpus != 1 else 1
        gpu_steps = 40 if self.settings.brief else 150
        steps = gpu_steps if self.gpus else 4
        data = self.photos("epochs", count * self.batch * steps)
        samples: Samples = defaultdict(list)
        for _ in range(min(self.settings.rounds, 3)):
            result = self.run_contender(count, "plain_epochs", self.device.type, data, self.batch)
            samples["end_to_end/plain"].append(result["images_per_s"])
            save = Path(tempfile.mkdtemp(dir=self.scratch))
            flags = ["--arch", ARCH, "--batch-size", self.batch, "--base-lr", 0.005, "--epochs", 2]
            flags += ["--recipe", "msr-darts"]  # The baseline's augmentation and auxiliary head.
            flags += ["--data", data, "--save", save, "--cuda" if self.gpus else "--no-cuda"]
            horovodrun(count, ROOT / "train.py", *flags)
            last = json_rows(save / "metrics.jsonl")[-1]
            samples["end_to_end/ours"].append(last["images_per_s"])
            samples["end_to_end/our_data_wait"].append(last["data_wait"])
        return samples

    def hardware(self) -> str:
        gpu = f", {self.gpus} × {call_in_child(torch.cuda.get_device_name)}" if self.gpus else ""
        return describe_cpu() + gpu


def summarise(samples: Samples) -> dict[str, Any]:
    """Print the median and range of each measurement in `samples`, and return them as a dict.

    Ratios between measurements, such as hvdarts's speed over plain PyTorch's, are included.
    """
    ratio_summaries = {
        key: median_and_range(ratios(samples, *pair))
        for key, pair in RATIOS.items()
        if set(pair) <= set(samples)
    }
    measured = {name: median_and_range(values) for name, values in samples.items()}
    for name, values in (measured | ratio_summaries).items():
        print(
            f"{name:32}{values['median']:10.2f}   ({values['least']:.2f} to {values['most']:.2f})"
        )
    return {key: values["median"] for key, values in ratio_summaries.items()} | {
        "spread": ratio_summaries,
        "measured": measured,
    }


def main() -> None:
    settings = BenchmarkOptions(
        **parse_flags(OptionParser(BenchmarkOptions, "benchmarks/run.py", __doc__), None)
    )
    settings = replace(settings, rounds=1) if settings.brief else settings
    output = results_file(settings.json, settings.overwrite)
    torch.set_num_threads(1)
    samples: Samples = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        os.environ.setdefault("TRITON_CACHE_DIR", f"{scratch}/kernels")  # Contenders share it.
        bench = BenchmarkSuite(settings, Path(scratch))
        environment = {
            "hardware": bench.hardware(),
            "torch": str(torch.__version__),
            "batch": bench.batch,
        }
        print(environment)
        for part in settings.only:
            print(part, flush=True)
            samples |= getattr(bench, part)()
    results = summarise(samples) | environment
    if output:
        output.write(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
