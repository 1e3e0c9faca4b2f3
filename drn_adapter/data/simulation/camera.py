"""Sensor noise, JPEG compression and overlays, on N x 3 x H x W RGB in [0, 1]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.data.simulation.parameters import ParameterSampler
from drn_adapter.ops.color import to_chroma, to_gray


def add_noise(images: Tensor, std: Tensor | float) -> Tensor:
    """Add Gaussian noise of `std` in each channel. Part of it is shared by the channels, as after demosaicing."""
    return images + std * (0.6 * torch.randn_like(images[:, :1]) + 0.8 * torch.randn_like(images))


def compress_jpeg(images: Tensor, step: Tensor) -> Tensor:
    """Quantize 8 x 8 DCT blocks as JPEG does, batched and on any device.

    Args:
        images: N x 3 x H x W, with H and W multiples of 8.
        step: N x 1 x 1 x 1, the quantization step of the lowest luminance frequency. 0.06 is near quality 50.

    Returns:
        The decompressed images.
    """
    index = torch.arange(8, device=images.device, dtype=images.dtype)
    basis = F.normalize(((2 * index + 1) * index[:, None] * torch.pi / 16).cos(), dim=1)
    table = 1 + 0.5 * (index[:, None, None] + index)

    def quantize(planes: Tensor, relative_steps: Tensor) -> Tensor:
        steps = relative_steps * step[..., None, None].clamp_min(1e-5)
        blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8))
        spectra = torch.einsum("ui,ncyixj,vj->ncyuxv", basis, blocks, basis)
        blocks = torch.einsum("ui,ncyuxv,vj->ncyixj", basis, (spectra / steps).round() * steps, basis)
        return blocks.reshape(planes.shape)

    return quantize(to_gray(images), table) + to_chroma(quantize(to_chroma(images), 0.8 * table.square()))


def add_overlay(images: Tensor) -> tuple[Tensor, Tensor]:
    """Paint letterbox bars, or a black or white box, on each square image. Return the images and the painted mask."""
    rng = ParameterSampler(len(images), 1, images.device)
    rows = torch.linspace(0, 1, images.shape[2], device=images.device)[:, None]
    bar_height = rng.uniform(0.02, 0.12)
    bars = (rows > 1 - bar_height) | ((rows < bar_height) & rng.bernoulli(0.3))
    is_box = box = rng.bernoulli(0.6)
    for positions in (rows, rows.T):
        extent = rng.uniform(0.08, 0.35)
        start = rng.uniform(-0.2, 1.2).clamp(0, 1) * (1 - extent)
        box = box & (positions >= start) & (positions <= start + extent)
    mask = torch.where(is_box, box, bars)
    return torch.where(mask, (is_box & rng.bernoulli(0.8)).to(images.dtype), images), mask
