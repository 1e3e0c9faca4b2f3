"""Conversions between integer pixels and floats in [0, 1], and between float precisions."""

import torch
from torch import Tensor

from drn_adapter.errors import DataError

RANGE_TOLERANCE = 0.1  # The overshoot of [0, 1] that noise or resampling can explain.


def convert_to_float(pixels: Tensor) -> Tensor:
    """Scale integer pixels to float32 in [0, 1]. Float pixels are returned unchanged."""
    return pixels if pixels.is_floating_point() else pixels.float().div_(torch.iinfo(pixels.dtype).max)


def convert_from_float(rgb: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamp `rgb` to [0, 1] and convert it to `dtype`, scaling to the full range of an integer dtype."""
    rgb = rgb.clamp(0, 1)
    return (rgb if dtype.is_floating_point else rgb.float().mul_(torch.iinfo(dtype).max).round_()).to(dtype)


def convert_dtype(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert pixels of any bit depth to `dtype`, rescaling their range."""
    return pixels if pixels.dtype == dtype else convert_from_float(convert_to_float(pixels), dtype)


def check_pixel_values(pixels: Tensor) -> None:
    """Raise `DataError` unless `pixels` is uint8, uint16, or float within `RANGE_TOLERANCE` of [0, 1]."""
    if not pixels.is_floating_point() and pixels.dtype not in (torch.uint8, torch.uint16):
        raise DataError(f"Expected uint8, uint16 or floats in [0, 1], got {pixels.dtype}. Convert the values.")
    if pixels.is_floating_point() and not -RANGE_TOLERANCE <= pixels.min() <= pixels.max() <= 1 + RANGE_TOLERANCE:
        raise DataError(
            f"Expected uint8, uint16 or floats in [0, 1], got {pixels.dtype} from {pixels.min().item():.3g} "
            f"to {pixels.max().item():.3g}. Scale the values so that white is 1, regardless of the model's input range."
        )


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Promote half precision to float32 for statistics, losses and FFTs. float64 is unchanged."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
