"""Statistics of a hazy image, computed on a thumbnail with black bars, captions and saturated pixels masked.

They are the input features of `ToneBlock`, so they are part of the file format.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.blocks.legacy.ops import to_gray

THUMBNAIL_SIZE = 48
BLACK_THRESHOLD = 2.5 / 255
WHITE_THRESHOLD = 252.5 / 255
# Radii are fractions of the image size, so the statistics are independent of resolution.
FINE_RADIUS = 0.05
NEAR_RADIUS = 0.1
WIDE_RADIUS = 0.27
SKY_HIGH_PASS = 0.0045  # The typical high-pass magnitude of a sky.


class SceneStatistics:
    """Masked statistics of hazy images. A map is N x C x 48 x 48, and spans the image without its black bars.

    Pure black and pure white pixels carry no information about the haze, so they have zero weight.

    Args:
        hazy: N x 3 x H x W RGB in [0, 1].
    """

    def __init__(self, hazy: Tensor) -> None:
        nonblack_mask = (hazy.amax(1, keepdim=True) > BLACK_THRESHOLD).to(hazy.dtype)
        self.valid_mask = nonblack_mask * (hazy.amin(1, keepdim=True) < WHITE_THRESHOLD)
        self.row_positions, self.row_weights = _build_downsampling_matrix(nonblack_mask.mean(3))
        self.column_positions, self.column_weights = _build_downsampling_matrix(nonblack_mask.mean(2))
        self.valid_fraction = self.row_weights @ (self.valid_mask @ self.column_weights.mT) + 1e-6
        self.weight = self.valid_fraction**4 + 1e-4
        positions = _compute_cell_centers(THUMBNAIL_SIZE, hazy)
        self.blur_matrices = {
            radius: _build_resampling_matrix(positions, positions, radius)
            for radius in (FINE_RADIUS, NEAR_RADIUS, WIDE_RADIUS)
        }
        self.blur_normalizers = {
            radius: matrix @ self.weight @ matrix.T for radius, matrix in self.blur_matrices.items()
        }

        self.input_thumbnail = self.to_thumbnail(hazy)
        self.airlight = self._estimate_airlight()
        self.sky_mask = self._compute_sky_mask(positions[:, None])
        self.non_sky_mask = 1.001 - self.sky_mask

    def to_thumbnail(self, image: Tensor) -> Tensor:
        """Downsample an N x C x H x W `image` of the input's size to a map."""
        return (self.row_weights @ ((image * self.valid_mask) @ self.column_weights.mT) / self.valid_fraction).clamp(
            -1, 2
        )

    def upsample(self, maps: Tensor) -> Tensor:
        """Upsample square maps of any size to N x C x H x W."""
        size = maps.shape[-1]
        row_weights, column_weights = (
            _build_resampling_matrix(positions, _compute_cell_centers(size, maps), 1.5 / size)
            for positions in (self.row_positions, self.column_positions)
        )
        return row_weights @ maps @ column_weights.mT

    def blur(self, maps: Tensor, radius: float) -> Tensor:
        """Compute the masked local mean. `radius` is `FINE_RADIUS`, `NEAR_RADIUS` or `WIDE_RADIUS`."""
        return (
            self.blur_matrices[radius]
            @ (maps * self.weight)
            @ self.blur_matrices[radius].T
            / self.blur_normalizers[radius]
        )

    def compute_mean(self, maps: Tensor, where: Tensor | float = 1.0) -> Tensor:
        """Compute the global mean weighted by `where`, N x C x 1 x 1."""
        weight = self.weight * where
        return (maps * weight).sum((2, 3), keepdim=True) / weight.sum((2, 3), keepdim=True)

    def compute_std(self, maps: Tensor, radius: float | None = None) -> Tensor:
        """Compute the local standard deviation within `radius`, or the global one for None."""
        moments = torch.cat([maps, maps.square()], 1)
        mean, mean_square = (self.compute_mean(moments) if radius is None else self.blur(moments, radius)).chunk(2, 1)
        return ((mean_square - mean.square()).clamp_min(0) + 1e-4).sqrt()

    def compute_high_pass(self, maps: Tensor) -> Tensor:
        """Compute the absolute difference from the local mean within `FINE_RADIUS`."""
        return (maps - self.blur(maps, FINE_RADIUS)).abs()

    def compute_contrast(self, maps: Tensor) -> Tensor:
        """Compute the geometric mean of the gray level's global standard deviation and mean high-pass magnitude."""
        return (self.compute_std(to_gray(maps)) * self.compute_mean(self.compute_high_pass(to_gray(maps)))).sqrt()

    def compute_dark_channel(self, maps: Tensor, window: int) -> Tensor:
        """Compute the minimum over channels and an odd `window` of valid cells."""
        negated = -torch.where(self.valid_fraction > 0.5, maps.amin(1, keepdim=True), 1)
        for size in ((window, 1), (1, window)):
            negated = F.max_pool2d(negated, size, 1, (size[0] // 2, size[1] // 2))
        return -negated

    def compute_relative_blueness(self) -> Tensor:
        """Compute each non-sky cell's blueness minus the non-sky mean, clamped to [-0.1, 0.1]."""
        blueness = compute_blueness(self.input_thumbnail)
        return (blueness - self.compute_mean(blueness, self.non_sky_mask)).clamp(-0.1, 0.1) * self.non_sky_mask

    def compute_color_correction_mask(self, image: Tensor) -> Tensor:
        """Compute a mask in [0, 1] that excludes cells near the airlight (opaque haze) and dark cells (no haze)."""
        intensity = to_gray(image) / to_gray(self.airlight)
        return linear_ramp(intensity, 0.3, 0.5) * linear_ramp(intensity, 0.9, 0.7)

    def _estimate_airlight(self) -> Tensor:
        """Average the cells with the highest dark channel. The minimum filter removes small light sources."""
        dark_channel = self.compute_dark_channel(self.input_thumbnail, 3) * (self.valid_fraction > 0.5)
        return (
            self.compute_mean(
                self.input_thumbnail, (20 * (dark_channel / (dark_channel.amax((2, 3), keepdim=True) + 0.05) - 1)).exp()
            )
            + 0.01
        )

    def _compute_sky_mask(self, y: Tensor) -> Tensor:
        """Compute a mask in [0, 1] of large, smooth upper regions that are blue or about as bright as the airlight."""
        high_pass = self.blur(self.compute_high_pass(to_gray(self.input_thumbnail)), NEAR_RADIUS)
        upper_mask = torch.maximum(
            (12 * (0.55 - y)).sigmoid(), linear_ramp(self.compute_mean(high_pass), 1e-3, 5e-4)
        )  # In a whiteout, every row qualifies.
        flat_upper_mask = (4 - 4 * high_pass / SKY_HIGH_PASS).sigmoid() * upper_mask
        # A blue sky has a gradient and may have clouds, so its smoothness threshold is higher.
        smooth_upper_mask = linear_ramp(high_pass, 3 * SKY_HIGH_PASS, 1.5 * SKY_HIGH_PASS) * linear_ramp(y, 0.6, 0.45)
        blueness = compute_blueness(self.input_thumbnail) / (to_gray(self.input_thumbnail) + 0.05)
        relative_blueness = blueness - self.compute_mean(blueness, 1.001 - upper_mask)
        blue_mask = linear_ramp(relative_blueness, 0.15, 0.25) * linear_ramp(
            self.compute_mean(relative_blueness, flat_upper_mask + 1e-4), 0.22, 0.3
        )
        sky = torch.maximum(self._compute_bright_sky_mask(flat_upper_mask), smooth_upper_mask * blue_mask)
        return sky * linear_ramp(self.compute_mean(sky), 0.05, 0.15)

    def _compute_bright_sky_mask(self, flat_upper_mask: Tensor) -> Tensor:
        intensity = to_gray(self.input_thumbnail)
        sky = flat_upper_mask * (15 * (intensity / to_gray(self.airlight) - 0.65)).sigmoid()
        # Exclude dense smoke, which is also smooth, but dim, bluish and about as bright as the non-sky region.
        sky_intensity = self.compute_mean(intensity, sky + 1e-4)
        intensity_ratio = sky_intensity / (self.compute_mean(intensity, 1.001 - sky) + 0.01)
        sky_scores = [
            linear_ramp(sky_intensity, 0.7, 0.8),
            linear_ramp(compute_blueness(self.airlight), 0.06, 0.03),
            linear_ramp(intensity_ratio, 1.25, 1.5),
        ]
        return sky * torch.stack(sky_scores).amax(0)


def compute_blueness(colors: Tensor) -> Tensor:
    """Return the blue channel minus the red channel."""
    return colors[:, 2:] - colors[:, :1]


def linear_ramp(values: Tensor, zero: float | Tensor, one: float | Tensor) -> Tensor:
    """Map `zero` to 0 and `one` to 1 linearly, and clamp to [0, 1]."""
    return ((values - zero) / (one - zero)).clamp(0, 1)


def _compute_cell_centers(count: int, reference: Tensor) -> Tensor:
    return (torch.arange(count, device=reference.device).to(reference.dtype) + 0.5) / count


def _build_resampling_matrix(target: Tensor, source: Tensor, radius: float | Tensor) -> Tensor:
    """Build a biweight resampling matrix from positions `source` to `target`. It exports for any size."""
    weights = (1 - ((target[..., None] - source[..., None, :]) / radius).square()).clamp_min(0).square()
    return weights / weights.sum(-1, keepdim=True)


def _build_downsampling_matrix(nonblack_fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's position in [0, 1], with black rows given zero extent, and the downsampling matrix."""
    extents = (50 * nonblack_fraction).clamp(1e-4, 1.0)
    extents = extents / extents.sum(2, keepdim=True)
    positions = extents.cumsum(2) - extents / 2
    radius = extents.amax(2, keepdim=True).clamp_min(1 / THUMBNAIL_SIZE)[..., None]
    weights = (
        _build_resampling_matrix(_compute_cell_centers(THUMBNAIL_SIZE, extents), positions, radius)
        * extents[..., None, :]
    )
    return positions, weights / weights.sum(-1, keepdim=True)
