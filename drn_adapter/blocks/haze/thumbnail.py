"""Resampling between an image and its fixed-size thumbnail, without letterbox bars and saturated pixels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.blocks.haze.rendering import Coefficients

BLACK_LEVEL, WHITE_LEVEL = 2.5 / 255, 252.5 / 255
# A black strip on one side only is a caption up to the first fraction of the image, and padding from the second.
MAX_CAPTION_FRACTION, MIN_PADDING_FRACTION = 0.12, 0.2


class ThumbnailSampler(NamedTuple):
    """Maps N x C x H x W images to thumbnails of `size` x `size`, and maps of any size back to H x W.

    Letterbox bars and black padding get no extent in the thumbnail. Other pure black and pure white pixels, as of a
    caption strip, cover part of the scene, so they are excluded and inpainted from their neighborhood. Resampling is
    done by matrix products, which export to ONNX for any image size.

    Attributes:
        valid_fraction: N x 1 x `size` x `size`, the fraction of each thumbnail pixel that was not excluded.
    """

    valid_mask: Tensor
    valid_fraction: Tensor
    row_positions: Tensor
    row_weights: Tensor
    column_positions: Tensor
    column_weights: Tensor

    @classmethod
    def from_images(cls, hazy: Tensor, size: int) -> ThumbnailSampler:
        """Build the sampler for N x 3 x H x W `hazy`, and thumbnails of `size` x `size`."""
        nonblack_mask = (hazy.amax(1, keepdim=True) > BLACK_LEVEL).to(hazy.dtype)
        valid_mask = nonblack_mask * (hazy.amin(1, keepdim=True) < WHITE_LEVEL)
        row_positions, row_weights = _build_downsampling_matrix(nonblack_mask.mean(3), size)
        column_positions, column_weights = _build_downsampling_matrix(nonblack_mask.mean(2), size)
        valid_fraction = row_weights @ (valid_mask @ column_weights.mT)
        return cls(valid_mask, valid_fraction, row_positions, row_weights, column_positions, column_weights)

    def downsample(self, images: Tensor) -> Tensor:
        """Return the N x C x `size` x `size` thumbnails of N x C x H x W `images`."""
        sums = self.row_weights @ ((images * self.valid_mask) @ self.column_weights.mT)
        coarse_sums, coarse_fraction = F.avg_pool2d(sums, 8), F.avg_pool2d(self.valid_fraction, 8)
        mean = coarse_sums.mean((2, 3), keepdim=True) / (coarse_fraction.mean((2, 3), keepdim=True) + 1e-6)
        background = (coarse_sums + 0.01 * mean) / (coarse_fraction + 0.01)
        return torch.addcmul(sums, 1 - self.valid_fraction, resample(background, sums.shape[2]))

    def upsample(self, maps: Coefficients) -> Coefficients:
        """Return N x C x S x S `maps` at H x W, interpolated smoothly."""
        centers = _compute_cell_centers(maps.gain.shape[2], maps.gain.dtype, maps.gain.device)
        row_weights = _build_kernel_matrix(self.row_positions, centers, 1.5 / len(centers))
        column_weights = _build_kernel_matrix(self.column_positions, centers, 1.5 / len(centers))
        return maps.transform_planes(lambda planes: row_weights @ (planes @ column_weights.mT))


def resample(maps: Tensor, size: int, radius: float = 0.0) -> Tensor:
    """Return square `maps` at `size` x `size`, low-pass filtered over at least `radius`, a fraction of their side."""
    weights = build_resampling_matrix(maps, size, radius)
    return weights @ maps @ weights.T


def build_resampling_matrix(maps: Tensor, size: int, radius: float = 0.0) -> Tensor:
    """Return the `size` x S matrix that resamples one axis of N x C x S x S `maps`, as `resample` does."""
    is_eager = type(maps) is Tensor and not torch.compiler.is_compiling()  # A traced tensor must not be cached.
    compute_matrix = _get_cached_matrix if is_eager else _compute_resampling_matrix
    return compute_matrix(maps.shape[2], size, radius, maps.dtype, maps.device)


def _compute_resampling_matrix(
    input_size: int, size: int, radius: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    positions, centers = (_compute_cell_centers(count, dtype, device) for count in (size, input_size))
    return _build_kernel_matrix(positions, centers, max(radius, 1.5 / input_size, 1 / size))


@functools.cache  # Without eviction, since a CUDA graph keeps reading the matrices that it was captured with.
@torch.inference_mode(False)
def _get_cached_matrix(input_size: int, size: int, radius: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = _compute_resampling_matrix(input_size, size, radius, dtype, device)
    if matrix.is_cuda:  # Any other CUDA stream may read it next.
        torch.cuda.current_stream(device).synchronize()
    return matrix


def _compute_cell_centers(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device).to(dtype) + 0.5) / count


def _build_kernel_matrix(targets: Tensor, sources: Tensor, radius: float | Tensor) -> Tensor:
    """Return the biweight kernel weights that interpolate values at positions `sources` to positions `targets`."""
    weights = (1 - ((targets[..., None] - sources[..., None, :]) / radius).square()).clamp_min(0).square()
    return weights / weights.sum(-1, keepdim=True)


def _build_downsampling_matrix(nonblack_fraction: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return each row's position in [0, 1], and the `size` x H matrix that downsamples the rows."""
    extents = (50 * nonblack_fraction).clamp(1e-4, 1.0)
    strip_mask = (extents.flip(2) - extents).relu()  # Black rows whose mirror image is not black.
    strip_fraction = strip_mask.mean(2, keepdim=True)
    caption_weight = (MIN_PADDING_FRACTION - strip_fraction) / (MIN_PADDING_FRACTION - MAX_CAPTION_FRACTION)
    extents = torch.addcmul(extents, caption_weight.clamp(0, 1), strip_mask)
    extents = extents / extents.sum(2, keepdim=True)
    positions = extents.cumsum(2) - extents / 2
    radius = extents.amax(2, keepdim=True).clamp_min(1 / size)[..., None]
    centers = _compute_cell_centers(size, extents.dtype, extents.device)
    weights = _build_kernel_matrix(centers, positions, radius) * extents[..., None, :]
    return positions, weights / weights.sum(-1, keepdim=True)
