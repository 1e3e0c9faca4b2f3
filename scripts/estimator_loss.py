"""The pretraining loss of the haze estimator. Images are N x C x S x S."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.blocks.haze.estimator import HazeEstimator
from drn_adapter.blocks.haze.rendering import Coefficients, compute_bounds, render_estimate, split_bands
from drn_adapter.blocks.haze.thumbnail import ThumbnailSampler
from drn_adapter.data.simulation.camera import add_noise, add_overlay
from drn_adapter.ops.color import to_gray
from scripts.pretraining_data import sample_contexts

TEXTURE_WEIGHT = 1.7
TEXTURE_QUANTILE = 0.7
SSIM_WEIGHT = 0.3
FLAT_GAIN_WEIGHT = 0.1
FLAT_DETAIL = 0.0025
OVERLAY_WEIGHT = 1.5
MAX_HIDDEN_NOISE = 0.009


def compute_loss(estimator: HazeEstimator, hazy: Tensor, target: Tensor) -> Tensor:
    """Return the scalar loss of a batch of whole domains.

    A quarter of the images run again under an overlay, which must not change the rest of their result. The images are
    rendered with noise that the estimator does not see, as a thumbnail hides the grain of a full-resolution photo.
    """
    count = len(hazy)
    overlaid, overlay_mask = add_overlay(hazy[::4])
    inputs = torch.cat([hazy, overlaid])
    sampler = ThumbnailSampler.from_images(inputs, inputs.shape[2])
    thumbnail = sampler.downsample(inputs)
    encoding = estimator.encode(thumbnail, sampler.valid_fraction)
    contexts = sample_contexts(encoding.embedding[:count])
    maps = estimator.decode(thumbnail, encoding, torch.cat([contexts, contexts[::4]]))

    noise = _sample_noise(hazy)
    inputs = inputs + torch.cat([noise, noise[::4]])
    rendered = render_estimate(*split_bands(inputs), sampler.upsample(maps))
    rendered = torch.lerp(rendered.clamp(*compute_bounds(inputs.clamp(0, 1))), rendered, 0.15)  # Keeps a gradient.
    result, overlaid_result = rendered.split([count, len(overlaid)])

    losses = _compute_reconstruction_loss(result, target + noise)
    losses = losses + FLAT_GAIN_WEIGHT * _compute_flat_gain_loss(Coefficients(*(m[:count] for m in maps)), hazy, target)
    overlay_loss = ((overlaid_result - result[::4]).abs() * ~overlay_mask).mean()
    # The square root gives images with little haze, whose errors are small, a larger weight.
    return torch.add((losses + 0.01).sqrt().mean(), overlay_loss, alpha=OVERLAY_WEIGHT)


def _sample_noise(images: Tensor) -> Tensor:
    """Return white noise plus coarser noise. The images share one pattern, since sampling it is slow on a CPU."""
    zeros = torch.zeros_like(images[:1])
    coarse = F.interpolate(add_noise(zeros[..., ::4, ::4], 0.4), images.shape[2:], mode="bilinear")
    return (add_noise(zeros, 1) + coarse) * MAX_HIDDEN_NOISE * torch.rand_like(images[:, :1, :1, :1])


def _compute_reconstruction_loss(result: Tensor, target: Tensor) -> Tensor:
    """Return each image's L1, gradient, SSIM and texture loss. The last offsets L1's regression to a hazy mean."""
    error = result - target
    gradient_loss = _sum_mean_gradients(F.avg_pool2d(error, 2)) + 0.5 * _sum_mean_gradients(to_gray(error))
    deficit = _compute_texture(target) - _compute_texture(result)
    texture_loss = torch.maximum(TEXTURE_QUANTILE * deficit, (TEXTURE_QUANTILE - 1) * deficit).mean((1, 2, 3))
    ssim_loss = 1 - _compute_block_ssim(to_gray(result), to_gray(target))
    return error.abs().mean((1, 2, 3)) + gradient_loss + TEXTURE_WEIGHT * texture_loss + SSIM_WEIGHT * ssim_loss


def _compute_flat_gain_loss(maps: Coefficients, hazy: Tensor, target: Tensor) -> Tensor:
    """Penalize gains above 1 in a sky, where the target is flat and not darkened, and they are undetermined."""
    flat_mask = (2 - F.avg_pool2d(split_bands(to_gray(target))[1].abs(), 4) / FLAT_DETAIL).clamp(0, 1)
    hazy_gray = F.avg_pool2d(to_gray(hazy), 4)
    flat_mask = flat_mask * (F.avg_pool2d(to_gray(target), 4) > hazy_gray - 0.03)
    slope = maps.gain + 2 * maps.curvature * hazy_gray
    excess = (slope - 1.1).relu() + 0.5 * (maps.fine_gain - 1).relu() + 0.5 * (maps.chroma_gain - 1.1).relu()
    return (flat_mask * excess).mean((1, 2, 3))


def _sum_mean_gradients(images: Tensor) -> Tensor:
    return images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))


def _compute_texture(images: Tensor) -> Tensor:
    """Return the local gradient magnitude."""
    gray = F.avg_pool2d(to_gray(images), 2)
    gradient = gray.diff(dim=2)[..., 1:].abs() + gray.diff(dim=3)[..., 1:, :].abs()
    return F.avg_pool2d(gradient, 7)


def _compute_block_ssim(x: Tensor, y: Tensor) -> Tensor:
    """Return each image's SSIM over 8 x 8 windows at a stride of 4, which costs far less than a dense one."""
    moments = F.avg_pool2d(F.avg_pool2d(torch.cat([x, y, x * x + y * y, x * y], 1), 4), 2, 1)
    mean_x, mean_y, mean_squares, mean_product = moments.split(1, 1)
    squared_means = mean_x.square() + mean_y.square()
    structure = (2 * (mean_product - mean_x * mean_y) + 9e-4) / (mean_squares - squared_means + 9e-4)
    return torch.mean(structure * (2 * mean_x * mean_y + 1e-4) / (squared_means + 1e-4), (1, 2, 3))
