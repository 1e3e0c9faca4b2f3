"""No-reference statistics of 1 x 3 x H x W RGB images in [0, 1], relative to a hazy input."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.ops.color import to_gray
from drn_adapter.ops.resizing import resize

THUMBNAIL_SIZE = 48
BLACK_LEVEL = 2.5 / 255
WHITE_LEVEL = 252.5 / 255
MAX_BAR_NONBLACK_FRACTION = 0.01  # A row or column with no more non-black pixels than this belongs to a black bar.
CONTRAST_RADIUS = 0.05
DETAIL_PATCH_SIZE = 16
MIN_VISIBLE_DETAIL = 0.01
STRIPE_SCALE = 0.025  # The amplitude of stripes at which the detail match is one half.
MAX_FLAT_STD = 1.5 / 255
MIN_FLAT_FRACTION = 0.05
GRAIN_QUANTILE = 0.25  # Grain is in all flat patches, but texture that dense haze hid is only in some.


class ThumbnailStatistics:
    """Statistics on 1 x C x 48 x 48 thumbnails that exclude the input's black bars and saturated pixels.

    Args:
        hazy: The input, 1 x 3 x H x W RGB in [0, 1].
    """

    def __init__(self, hazy: Tensor) -> None:
        nonblack_mask = hazy.amax(1, keepdim=True) > BLACK_LEVEL
        self.valid_mask = (nonblack_mask & (hazy.amin(1, keepdim=True) < WHITE_LEVEL)).to(hazy.dtype)
        self.row_mask = _find_content_rows(nonblack_mask[0, 0])
        self.column_mask = _find_content_rows(nonblack_mask[0, 0].T)
        self.valid_fraction = self._downsample_content(self.valid_mask) + 1e-6
        self.weight = self.valid_fraction**4 + 1e-4

    def to_thumbnail(self, image: Tensor) -> Tensor:
        """Downsample the valid pixels of an image that has the input's size."""
        return self._downsample_content(image * self.valid_mask) / self.valid_fraction

    def compute_mean(self, thumbnail: Tensor) -> Tensor:
        """Return the weighted mean of each channel, 1 x C x 1 x 1."""
        return (thumbnail * self.weight).sum((2, 3), keepdim=True) / self.weight.sum()

    def compute_high_pass(self, thumbnail: Tensor, radius: float) -> Tensor:
        """Subtract the weighted local mean within `radius`, a fraction of the thumbnail's side."""
        positions = torch.arange(THUMBNAIL_SIZE).to(thumbnail) / THUMBNAIL_SIZE
        kernel = (1 - ((positions[:, None] - positions) / radius).square()).clamp_min(0).square()
        return thumbnail - kernel @ (thumbnail * self.weight) @ kernel / (kernel @ self.weight @ kernel)

    def compute_contrast(self, thumbnail: Tensor) -> float:
        """Return the geometric mean of the intensity's standard deviation and its mean high-pass magnitude."""
        gray = to_gray(thumbnail)
        std = (self.compute_mean((gray - self.compute_mean(gray)).square()) + 1e-4).sqrt()
        return (std * self.compute_mean(self.compute_high_pass(gray, CONTRAST_RADIUS).abs())).sqrt().item()

    def _downsample_content(self, image: Tensor) -> Tensor:
        return resize(image[:, :, self.row_mask][..., self.column_mask], THUMBNAIL_SIZE, THUMBNAIL_SIZE)


def compute_detail_match(image: Tensor, hazy: Tensor) -> float:
    """Measure how much of an image's high-pass energy is the input's, scaled by a positive gain in each patch.

    Args:
        image: A dehazed image, 1 x 3 x H x W RGB in [0, 1] with H and W of at least 9.
        hazy: The input, of the same shape.

    Returns:
        A fraction in [0, 1], the minimum over full and one-third resolution.
    """
    fractions = []
    for stride in (1, 3):
        gray = F.avg_pool2d(to_gray(torch.cat([image, hazy])), stride)
        detail, input_detail = gray[..., 1:-1, 1:-1] - F.avg_pool2d(gray, 3, 1)
        products = torch.cat([detail * input_detail, detail.square(), input_detail.square()])
        patch_size = min(DETAIL_PATCH_SIZE, *detail.shape[1:])
        covariance, energy, input_energy = F.avg_pool2d(products, patch_size)
        gains = covariance.clamp_min(0) / (input_energy + 1e-10)
        explained_energy = gains * covariance
        fractions.append((explained_energy.mean() + 1e-6) / (energy.mean() + 1e-6))
        # Strong edges dominate the global ratio, so noise in flat regions needs the mean of per-patch ratios.
        fractions.append(((explained_energy + MIN_VISIBLE_DETAIL**2) / (energy + MIN_VISIBLE_DETAIL**2)).mean())
        # Texture can hide stripes from both ratios, but unlike them it averages out along a row or a column.
        gains = gains.repeat_interleave(patch_size, 0).repeat_interleave(patch_size, 1)
        crop = (0, *map(slice, gains.shape))
        unexplained = detail[crop] - gains * input_detail[crop]
        stripe_energy = torch.stack([unexplained.mean(axis).square().median() for axis in (0, 1)]).max()
        fractions.append(STRIPE_SCALE**2 / (stripe_energy + STRIPE_SCALE**2))
    return torch.stack(fractions).min().item()


def find_flat_patches(hazy: Tensor) -> Tensor:
    """Find the unclipped patches that hold no structure except noise.

    Args:
        hazy: The input, 1 x 3 x H x W RGB in [0, 1] with H and W of at least 3.

    Returns:
        A Boolean mask with one element per patch.
    """
    smooth, fine = _split_patches(to_gray(hazy))
    # The 3 x 3 mean keeps a third of white noise.
    is_flat = smooth.var((0, 1), correction=0) < MAX_FLAT_STD**2 + fine.square().mean((0, 1)) / 4
    mean = smooth.mean((0, 1))
    return is_flat & (mean > BLACK_LEVEL) & (mean < WHITE_LEVEL)


def compute_grain(image: Tensor, flat_mask: Tensor) -> float:
    """Measure the noise in flat regions.

    Args:
        image: 1 x 3 x H x W RGB in [0, 1].
        flat_mask: `find_flat_patches` of the input, which has the same shape.

    Returns:
        The RMS of the high-pass band in 8-bit levels, or 0 if under `MIN_FLAT_FRACTION` of the patches are flat.
    """
    if flat_mask.float().mean() < MIN_FLAT_FRACTION:
        return 0.0
    _, fine = _split_patches(image)
    return 255 * fine.square().mean((0, 1))[flat_mask].sqrt().quantile(GRAIN_QUANTILE).item()


def _split_patches(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 3 x 3 mean and the remainder of a 1 x C x H x W image, each as C x pixels x patches."""
    smooth = F.avg_pool2d(image, 3, 1)
    size = min(DETAIL_PATCH_SIZE, *smooth.shape[2:])
    bands = torch.cat([smooth, image[..., 1:-1, 1:-1] - smooth])
    smooth_patches, fine_patches = F.unfold(bands, size, stride=size).unflatten(1, (-1, size**2))
    return smooth_patches, fine_patches


def _find_content_rows(nonblack_mask: Tensor) -> Tensor:
    row_mask = nonblack_mask.float().mean(1) > MAX_BAR_NONBLACK_FRACTION
    return row_mask if row_mask.any() else ~row_mask
