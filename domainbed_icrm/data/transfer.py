"""Sending tensors to a device without waiting for it."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device | None) -> Tensor:
    """From pinned memory, a copy to a GPU overlaps its work."""
    if device is None or x.device == device:
        return x
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def blank_bytes(shape: Sequence[int], device: torch.device | None) -> Tensor:
    """On the CPU, and pinned already if it is bound for a GPU. Any thread may call it."""
    if device is None or device.type != "cuda":
        return torch.empty(shape, dtype=torch.uint8)
    with torch.cuda.device(device):
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)


@cache
def per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """[channels, 1, 1]"""
    return to_device(torch.tensor(values).view(-1, 1, 1), device)
