"""What --precision auto means on this device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hvdarts.utils.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, stored: str | None, device: torch.device) -> str:
    """`stored` is the choice of the run being resumed, which `auto` keeps if it can."""
    gpu = device.type == "cuda"
    has_bf16 = not gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "bf16" and not has_bf16:
        raise UsageError("--precision bf16 needs an Ampere GPU or later. Use fp16 or fp32.")
    if asked != "auto":
        return asked
    if stored in ("fp32", "fp16") or (stored == "bf16" and has_bf16):
        return stored
    if not gpu:
        return "fp32"
    return "bf16" if has_bf16 else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)
