"""Frozen copies of the tensor operations that the legacy blocks use. Images are N x C x H x W."""

import torch
from torch import Tensor


def to_gray(images: Tensor) -> Tensor:
    return images.mean(1, keepdim=True)


def to_chroma(images: Tensor) -> Tensor:
    return images - to_gray(images)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
