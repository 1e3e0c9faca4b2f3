"""Copies of large tensors between the host and a device."""

import torch
from torch import Tensor


def transfer_pixels(pixels: Tensor, device: torch.device) -> Tensor:
    """Return `pixels.to(device)`. A copy to or from CUDA is staged in pinned memory, which torch fills in parallel."""
    if {pixels.device.type, device.type} != {"cpu", "cuda"}:
        return pixels.to(device)
    return torch.empty_like(pixels, device="cpu", pin_memory=True).copy_(pixels).to(device, copy=True)
