"""Tone operations that the stages of the simulator share. Images are N x C x S x S."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.ops.color import to_gray


def compute_mean(images: Tensor) -> Tensor:
    """Return each image's mean, N x 1 x 1 x 1."""
    return images.mean((1, 2, 3), keepdim=True)


def apply_blur(images: Tensor, sigma: float) -> Tensor:
    """Apply a wide Gaussian blur at low resolution. `sigma` is a fraction of the image's side."""
    positions = torch.linspace(0, 1, images.shape[2], device=images.device)
    centers = torch.linspace(1 / 64, 63 / 64, 32, device=images.device)
    weights = (-((positions[:, None] - centers) / sigma).square() / 2).softmax(1)
    return weights @ F.adaptive_avg_pool2d(images, 32) @ weights.T


def compute_fine_detail(images: Tensor) -> Tensor:
    """Return the difference from the 3 x 3 local mean."""
    return images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def apply_exposure(images: Tensor, log_gain: Tensor) -> Tensor:
    """Add `log_gain` to the logit of the gray level, so that black and white stay fixed."""
    gain = log_gain.exp()
    return (images * (gain / (1 + (gain - 1) * to_gray(images)))).clamp(0, 1)
