"""Measure hvdarts beside the plain baseline and its peers, in turns, in one run.

    python benchmarks/run.py --data photos --json results.json

The network is DARTS_V2 at width 48, 14 cells and 224 px. docs/performance.md explains the keys.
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
from hvdarts.benchmarks.launching import HAS_HOROVOD, horovodrun, json_rows, processor, torchrun
from hvdarts.benchmarks.photos import write_photos
from hvdarts.benchmarks.timing import Contender, Samples, in_child, race, ratios, spread
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.tools.pack import PackOptions, pack
from hvdarts.utils.files import write_result
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import Parser, option

ARCH = "DARTS_V2"
CONTENDERS = ROOT / "benchmarks/ranks/contenders.py"
PARTS = ("load", "step", "cells", "memory", "infer", "search", "exchange", "torchrun", "end_to_end")
PATHS: dict[str, dict[str, Any]] = {"torch": {"kernels": "torch"}, "fused": {"kernels": "fused"}}
GPU_FORMS: dict[str, dict[str, Any]] = {
    "fp32_eager": {"kernels": "torch", "precision": "fp32", "cuda_graphs": False},
    "eager": {"kernels": "torch", "cuda_graphs": False},
    "fp16_graphs": {"precision": "fp16"},
    "fp32_graphs": {"precision": "fp32"},
}
# Each key, and the two measurements that it divides.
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
    **{f"step_{form}": (f"step/{form}", "step/plain") for form in (*PATHS, *GPU_FORMS, "compile")},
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
class Settings:
    data: str | None = option(None, "Photos to encode again. Default: drawn noise.", metavar="DIR")
    json: str | None = option(None, "Write all results here.", metavar="FILE")
    only: tuple[str, ...] = option(PARTS, "The parts to run.", choices=PARTS, metavar="PART")
    rounds: int = option(5, "Turns for each contender; at most 3 under a launcher.", least=1)
    seconds: float = option(2.0, "Least length of a turn.", above=0)
    batch_size: int | None = option(None, "Default: 16 on a CPU, 128 on a GPU.", least=2)
    cuda: bool = option(True, "Use GPUs when there are any.")
    compile: bool = option(False, "Also measure --compile, which takes minutes.")
    brief: bool = option(False, "One round, short epochs, and of the step only its two paths.")


class Bench:
    def __init__(self, settings: Settings, work: Path) -> None:
        self.settings, self.work = settings, work
        self.gpus = torch.cuda.device_count() if settings.cuda else 0
        self.device = torch.device("cuda" if self.gpus else "cpu")
        self.batch = settings.batch_size or (128 if self.gpus else 16)

    def race(self, contenders: dict[str, Contender], threads: int | None = None) -> Samples:
        return race(
            contenders, self.settings.rounds, self.settings.seconds, threads or usable_cores(), 3
        )

    def photos(self, name: str, total: int) -> Path:
        mean = write_photos(self.settings.data, self.work / name, min(total, 320), total)
        print(f"  {total:,} JPEGs of 500×375, {mean / 1000:.0f} KB on average", flush=True)
        return self.work / name

    def ranks(self, count: int, name: str, kind: str, *arguments: object) -> dict[str, float]:
        output = horovodrun(count, CONTENDERS, name, kind, *arguments)
        return json.loads(re.findall("RESULT (.*)", output)[0])

    def load(self) -> Samples:
        folder = self.photos("load", 320)
        packs = (self.work / "pack", self.work / "raw")
        for out, raw in zip(packs, (False, True), strict=True):
            pack(str(folder), out, PackOptions(raw=raw, workers=1))
        return self.race(loading.contenders(folder, *packs, self.device, self.batch), 1)

    def _steps(
        self, arch: str, prefix: str, forms: dict[str, dict[str, Any]]
    ) -> dict[str, Contender]:
        arguments = (arch, self.batch, self.device)
        own = {
            f"{prefix}/{name}": partial(steps.our_step, *arguments, **flags)
            for name, flags in forms.items()
        }
        return {f"{prefix}/plain": partial(steps.plain_step, *arguments), **own}

    def step(self) -> Samples:
        forms: dict[str, dict[str, Any]] = {"ours": {}} | (PATHS if self.gpus else {})
        if self.settings.brief:
            return self.race(self._steps(ARCH, "step", forms))
        if self.gpus:
            forms |= GPU_FORMS
        if self.settings.compile:
            forms["compile"] = {"compile": True}
        limit = partial(steps.matmul_limit, ARCH, self.device)
        return self.race(self._steps(ARCH, "step", forms) | {"step/matmul_limit": limit})

    def cells(self) -> Samples:
        races = (
            self.race(self._steps(arch, arch, {"ours": {}})) for arch in ("pdarts", "msrdarts")
        )
        return {name: values for samples in races for name, values in samples.items()}

    def memory(self) -> Samples:
        return in_child(partial(steps.saved_megabytes, ARCH))

    def infer(self) -> Samples:
        arguments = (ARCH, self.batch, self.device)
        contenders: dict[str, Contender] = {
            "infer/plain": partial(steps.plain_inference, *arguments),
            "infer/ours": partial(steps.our_inference, *arguments),
        }
        if not self.gpus:
            contenders["infer/onnxruntime"] = partial(steps.onnx_inference, ARCH, self.batch)
        return self.race(contenders)

    def search(self) -> Samples:
        contenders = search.contenders(self.batch, self.device)
        return self.race(contenders) | in_child(search.saved_megabytes)

    def exchange(self) -> Samples:
        samples: Samples = defaultdict(list)
        for _ in range(min(self.settings.rounds, 3)):
            for name in ("default", "ours", "ddp"):
                found = self.ranks(
                    2, name, "cuda" if self.gpus > 1 else "cpu", tempfile.mkdtemp(dir=self.work)
                )
                samples[f"exchange_ms/{name}_step"].append(1000 * found["with"])
                if "without" in found:
                    samples[f"exchange_ms/{name}_adds"].append(
                        1000 * (found["with"] - found["without"])
                    )
        return samples

    def torchrun(self) -> Samples:
        samples: Samples = defaultdict(list)
        kind = "cuda" if self.gpus > 1 else "cpu"
        for _ in range(min(self.settings.rounds, 3)):
            output = torchrun(2, CONTENDERS, "ours_and_ddp", kind, self.work)
            for name, seconds in json.loads(re.findall("RESULT (.*)", output)[0]).items():
                samples[f"torchrun_ms/{name}_step"].append(1000 * seconds)
        return samples

    def end_to_end(self) -> Samples:
        count = (min(self.gpus, 2) or 2) if HAS_HOROVOD else 1
        steps = (40 if self.settings.brief else 150) if self.gpus else 4
        data = self.photos("epochs", count * self.batch * steps)
        samples: Samples = defaultdict(list)
        for _ in range(min(self.settings.rounds, 3)):
            found = self.ranks(count, "plain_epochs", self.device.type, data, self.batch)
            samples["end_to_end/plain"].append(found["images_per_s"])
            save = Path(tempfile.mkdtemp(dir=self.work))
            flags = ["--arch", ARCH, "--batch-size", self.batch, "--base-lr", 0.005, "--epochs", 2]
            flags += ["--data", data, "--save", save, "--cuda" if self.gpus else "--no-cuda"]
            horovodrun(count, ROOT / "train.py", *flags)
            last = json_rows(save / "metrics.jsonl")[-1]
            samples["end_to_end/ours"].append(last["images_per_s"])
            samples["end_to_end/our_data_wait"].append(last["data_wait"])
        return samples

    def hardware(self) -> str:
        gpu = f", {self.gpus} × {in_child(torch.cuda.get_device_name)}" if self.gpus else ""
        return processor() + gpu


def summarise(samples: Samples) -> dict[str, Any]:
    found = {
        key: spread(ratios(samples, *pair))
        for key, pair in RATIOS.items()
        if set(pair) <= set(samples)
    }
    measured = {name: spread(values) for name, values in samples.items()}
    for name, values in (measured | found).items():
        print(
            f"{name:32}{values['median']:10.2f}   ({values['least']:.2f} to {values['most']:.2f})"
        )
    return {key: values["median"] for key, values in found.items()} | {
        "spread": found,
        "measured": measured,
    }


def main() -> None:
    settings = Settings(**parse_flags(Parser(Settings, "benchmarks/run.py", __doc__), None))
    settings = replace(settings, rounds=1) if settings.brief else settings
    torch.set_num_threads(1)
    samples: Samples = {}
    with tempfile.TemporaryDirectory() as work:
        os.environ["XDG_CACHE_HOME"] = work
        os.environ.setdefault("TRITON_CACHE_DIR", f"{work}/kernels")  # Contenders share it.
        bench = Bench(settings, Path(work))
        about = {
            "hardware": bench.hardware(),
            "torch": str(torch.__version__),
            "batch": bench.batch,
        }
        print(about)
        for part in settings.only:
            print(part, flush=True)
            samples |= getattr(bench, part)()
    results = summarise(samples) | about
    if settings.json:
        write_result(Path(settings.json), json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
