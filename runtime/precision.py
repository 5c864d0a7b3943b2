"""Resolves --precision for a device, and provides the matching autocast context."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hvdarts.utils.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(requested: str, stored: str | None, device: torch.device) -> str:
    """Turn `requested`, the value of --precision, into "fp32", "bf16" or "fp16" for `device`.

    `stored` is the precision that a resumed run has used so far, or None for a new run. A request
    for "auto" returns `stored` if the device supports that precision.
    """
    gpu = device.type == "cuda"
    has_bf16 = not gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    if requested == "bf16" and not has_bf16:
        raise UsageError("--precision bf16 needs an Ampere GPU or later. Use fp16 or fp32.")
    if requested != "auto":
        return requested
    if stored in ("fp32", "fp16") or (stored == "bf16" and has_bf16):
        return stored
    if not gpu:
        return "fp32"
    return "bf16" if has_bf16 else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)
