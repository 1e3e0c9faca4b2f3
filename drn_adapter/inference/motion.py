"""Estimate the camera's motion between two frames, without host synchronization."""

import torch
from torch import Tensor

from drn_adapter.blocks.haze.rendering import apply_box_filter

# These keep the shift finite where the gradients have one direction, and where there are none.
RELATIVE_DAMPING, ABSOLUTE_DAMPING = 1e-3, 1e-5
ERROR_QUANTILE = 0.7  # Over cells. It ignores a moving object, but not the ground under a featureless sky.
# The ratios of the errors with and without a shift at which it gets no weight, and its whole weight.
# Interpolation alone lowers the error of a static scene, since it smooths the noise.
STATIC_ERROR_RATIO, MOVING_ERROR_RATIO = 0.85, 0.7


def estimate_shift(previous_cells: Tensor, cells: Tensor) -> Tensor:
    """Fit a translation of up to about one cell by least squares (Lucas and Kanade, 1981).

    Args:
        previous_cells: The previous frame, 1 x 3 x S x S.
        cells: The next frame, of the same shape.

    Returns:
        The `shift` with which `shift_maps` turns `previous_cells` into `cells`. It is zero unless it lowers the error
        of most cells, so an object that crosses a static scene causes none.
    """
    # Central differences underestimate the gradients of fine detail.
    previous_cells, cells = apply_box_filter(torch.cat([previous_cells, cells])).split(1)
    gradients = torch.stack(torch.gradient((previous_cells + cells) / 2, dim=(2, 3)))
    gradients = (gradients - gradients.mean((3, 4), keepdim=True)).flatten(1)  # A change of exposure is no motion.
    gram = (gradients[:, None] * gradients).sum(2)
    moments = (gradients * (cells - previous_cells).flatten()).sum(1)
    # Cramer's rule needs no solver library, which may not support CUDA graphs.
    diagonal = (1 + RELATIVE_DAMPING) * gram.diagonal() + ABSOLUTE_DAMPING
    determinant = diagonal[0] * diagonal[1] - gram[0, 1].square()
    shift = (diagonal.flip(0) * moments - gram[0, 1] * moments.flip(0)) / determinant
    errors = (torch.cat([previous_cells, shift_maps(previous_cells, shift)]) - cells).abs().amax(1).flatten(1)
    static_error, shifted_error = errors.sort().values[:, int(ERROR_QUANTILE * errors.shape[1])]
    error_ratio = (shifted_error + 1e-6) / (static_error + 1e-6)
    weight: Tensor = (STATIC_ERROR_RATIO - error_ratio) / (STATIC_ERROR_RATIO - MOVING_ERROR_RATIO)
    return weight.clamp(0, 1) * shift


def shift_maps(maps: Tensor, shift: Tensor) -> Tensor:
    """Sample N x C x S x S `maps` at a row and a column offset, `shift`. Their edges are replicated.

    This avoids matrix products, whose rounding under TF32 would accumulate over frames.
    """
    size = maps.shape[2]
    positions = (torch.arange(size, device=maps.device) + shift[:, None]).clamp(0, size - 1)
    for lower, upper, fraction in zip(positions.long(), positions.ceil().long(), positions.frac(), strict=True):
        rows = maps.index_select(2, lower).lerp(maps.index_select(2, upper), fraction[:, None])
        maps = rows.mT  # The second transpose restores the axes.
    return maps.contiguous()
