"""Choosing the device that lessons and checks run on."""

import os

import torch


def usable_device(wanted: str | torch.device) -> torch.device:
    """`wanted` as a device, or a ValueError that says why it cannot be used."""
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ValueError(f"{wanted!r} is not a device. Use 'cpu', 'cuda' or 'cuda:N'.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"The course runs on 'cpu' and 'cuda', not on {str(device)!r}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device {str(device)!r} is not available: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs here. Use 'cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_device(override: str | torch.device | None = None) -> torch.device:
    """`override` if given, else TORCH_PATTERNS_DEVICE if set, else CUDA if it is there, else the CPU."""
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    return usable_device(override or os.environ.get("TORCH_PATTERNS_DEVICE") or automatic)
