"""Choosing a device and a precision that the hardware really has."""

import torch

from advmint.errors import InputError, first_line, require_choice

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")


def pick_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        return torch.device(
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name} is not usable here ({first_line(error)}). Try cpu.") from error
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    require_choice("precision", precision, ("auto", *_PRECISIONS))
    if precision != "auto":
        return _PRECISIONS[precision]
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
        return torch.bfloat16 if native else torch.float32
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16 if device.type in ("cuda", "mps") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    low = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype=dtype if low else None, enabled=low)
