"""Guided upsampling of a model's residual (He and Sun, Fast Guided Filter, 2015).

A smooth gain and a bias are fitted at low resolution, upsampled, and applied to the full-resolution input. The gain
scales the detail that downsampling removed, so edges stay aligned with the input.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.blocks.haze.rendering import apply_box_filter
from drn_adapter.ops.color import to_gray
from drn_adapter.ops.dtypes import convert_from_float, convert_to_float
from drn_adapter.ops.resizing import STRIP_PIXELS

WINDOW_SIZE = 5


class AffineCoefficients(NamedTuple):
    """The per-pixel transform `output = image + gain * image + bias`.

    `gain` is N x 1 x h x w, and `bias` is N x 3 x h x w. The channels share a gain, so gray noise stays gray.
    """

    gain: Tensor
    bias: Tensor


def fit_coefficients(hazy: Tensor, dehazed: Tensor, variance_epsilon: float = 3e-5) -> AffineCoefficients:
    """Fit the gain by local linear regression, and assign the remaining residual to the bias.

    Args:
        hazy: The model's input, N x 3 x h x w RGB in [0, 1].
        dehazed: The model's output, N x 3 x h x w.
        variance_epsilon: A window with less variance is mostly noise, which is not amplified.

    Returns:
        Coefficients that map `hazy` to `dehazed` exactly.
    """
    residual = dehazed - hazy
    compute_mean = functools.partial(apply_box_filter, size=WINDOW_SIZE)
    mean = compute_mean(hazy)
    variance = compute_mean(to_gray(hazy * hazy)) - to_gray(mean * mean)
    covariance = compute_mean(to_gray(hazy * residual)) - to_gray(mean * compute_mean(residual))
    gain = compute_mean(covariance / (variance + variance_epsilon))
    return AffineCoefficients(gain, residual - gain * hazy)


def apply_coefficients(images: Tensor, coefficients: AffineCoefficients) -> Tensor:
    """Upsample and apply coefficients. This can be exported to ONNX.

    Args:
        images: N x 3 x H x W RGB in [0, 1].
        coefficients: Coefficients of any spatial size.

    Returns:
        N x 3 x H x W RGB in [0, 1].
    """
    gain, bias = (F.interpolate(tensor, images.shape[2:], mode="bilinear") for tensor in coefficients)
    return (images + gain * images + bias).clamp(0, 1)


def apply_coefficients_to_pixels(pixels: Tensor, coefficients: AffineCoefficients) -> Tensor:
    """Compute `apply_coefficients` for one image of any bit depth, without host synchronization.

    Args:
        pixels: 3 x H x W RGB, as uint8, uint16 or floats in [0, 1].
        coefficients: float32, for one image, on the device of `pixels`.

    Returns:
        3 x H x W pixels with the dtype and device of `pixels`.
    """
    if pixels.is_cpu:
        return _apply_coefficients_in_strips(pixels, coefficients)
    return convert_from_float(apply_coefficients(convert_to_float(pixels)[None], coefficients)[0], pixels.dtype)


def _apply_coefficients_in_strips(pixels: Tensor, coefficients: AffineCoefficients) -> Tensor:
    """Compute `apply_coefficients` for 3 x H x W `pixels` in strips that fit in the CPU's cache."""
    _, height, width = pixels.shape
    max_value = 1 if pixels.is_floating_point() else torch.iinfo(pixels.dtype).max
    rounding_offset = 0 if pixels.is_floating_point() else 0.5
    gain, bias = coefficients
    maps = torch.cat([1 + gain.expand_as(bias), bias * max_value + rounding_offset]).permute(3, 1, 2, 0)
    column_taps, row_taps = _compute_taps(maps.shape[0], width), _compute_taps(maps.shape[2], height)
    output = pixels.new_empty(height, width, 3)  # Channels last, like a decoded image.
    row_count = math.ceil(STRIP_PIXELS / width)
    strips = (tensor.split(row_count) for tensor in (pixels.permute(1, 2, 0), output, *row_taps))
    for input_strip, output_strip, indices, weights in zip(*strips, strict=True):
        first_row, last_row = int(indices[0, 0]), int(indices[-1, 1])
        columns = _interpolate_rows(maps[:, :, first_row : last_row + 1].flatten(1), *column_taps)
        rows = columns.view(3 * width, -1).T.contiguous()  # Rows of gains and of biases alternate.
        indices = 2 * (indices - first_row)
        gains, biases = (_interpolate_rows(rows, indices + offset, weights) for offset in (0, 1))
        values = biases.addcmul_(gains, input_strip.flatten(1).float()).clamp_(0, max_value)
        # torch converts float to uint8 four times faster through int16.
        output_strip.copy_((values.short() if pixels.dtype == torch.uint8 else values).view_as(input_strip))
    return output.permute(2, 0, 1)


def _compute_taps(input_size: int, size: int) -> tuple[Tensor, Tensor]:
    """Return the `size` x 2 indices and weights that interpolate an axis of `input_size` linearly."""
    positions = ((torch.arange(size, dtype=torch.float32) + 0.5) * (input_size / size) - 0.5).clamp(0, input_size - 1)
    fractions = positions.frac()
    return torch.stack([positions.floor(), positions.ceil()], 1).long(), torch.stack([1 - fractions, fractions], 1)


def _interpolate_rows(matrix: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return weighted sums of the rows of `matrix`. This kernel is faster than `F.interpolate` or a matrix product."""
    return F.embedding_bag(indices, matrix, mode="sum", per_sample_weights=weights)
