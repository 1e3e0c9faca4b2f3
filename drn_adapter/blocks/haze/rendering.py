"""Apply low-resolution coefficients to a full-resolution image."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F


class Coefficients(NamedTuple):
    """Maps that turn a hazy image into the estimate. `bias` is N x 3 x H x W, and the others N x 1 x H x W.

    The low band's gray level goes through a quadratic curve. Chroma and the finest band have their own gains, so that
    contrast can rise without amplifying noise.
    """

    gain: Tensor
    curvature: Tensor
    fine_gain: Tensor
    chroma_gain: Tensor
    fine_chroma_gain: Tensor
    bias: Tensor

    def transform_planes(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function`, which keeps the channel count, to all maps as one tensor."""
        return type(self)(*function(torch.cat(self, 1)).split([plane.shape[1] for plane in self], 1))


def render_estimate(low: Tensor, fine: Tensor, maps: Coefficients) -> Tensor:
    """Return the unclamped estimate from the two N x 3 x H x W bands of `split_bands`, and `maps` of that size."""
    low_gray = low.mean(1, keepdim=True)
    gray = torch.addcmul(maps.gain - maps.chroma_gain, maps.curvature, low_gray) * low_gray
    gray = torch.addcmul(gray, maps.fine_gain - maps.fine_chroma_gain, fine.mean(1, keepdim=True))
    return (maps.bias + gray).addcmul_(maps.chroma_gain, low).addcmul_(maps.fine_chroma_gain, fine)


def split_bands(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 3 x 3 local mean of N x C x H x W `images`, and the remainder."""
    low = apply_box_filter(images)
    return low, images - low


def apply_box_filter(images: Tensor, size: int = 3) -> Tensor:
    """Return the `size` x `size` local mean. On a CPU, summing shifted views is far faster than `avg_pool2d`."""
    sums = F.pad(images, [size // 2] * 4, mode="replicate")
    if not images.is_cpu:
        return F.avg_pool2d(sums, size, stride=1)
    for axis in (2, 3):
        first, second, *others = (sums.narrow(axis, start, images.shape[axis]) for start in range(size))
        sums = first + second
        for view in others:
            sums.add_(view)
    return sums.div_(size**2)


def compute_bounds(hazy: Tensor) -> tuple[Tensor, Tensor]:
    """Return per-pixel bounds on the estimate: black stays black, white stays white, and no other pixel is clipped."""
    lower = torch.maximum(0.06 * hazy, 12 * hazy.amin(1, keepdim=True) - 11)
    upper = torch.minimum(4 * hazy, 0.7 + 0.3 * hazy).clamp_max(0.995).maximum(hazy)
    return lower, upper
