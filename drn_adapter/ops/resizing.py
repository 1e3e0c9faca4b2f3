"""Resizing and downsampling of images."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.ops.dtypes import convert_to_float

STRIP_PIXELS = 100_000  # A strip of this area fits in the CPU cache.
Interpolation = Literal["bilinear", "bicubic"]


def resize(images: Tensor, height: int, width: int, *, mode: Interpolation = "bilinear") -> Tensor:
    """Resize N x C x H x W `images` to N x C x `height` x `width`, with antialiasing."""
    return F.interpolate(images, (height, width), mode=mode, antialias=True)


def resize_to_area(images: Tensor, area: int) -> Tensor:
    """Resize N x C x H x W `images` to about `area` pixels, with H and W at least 16 and aspect ratio at most 16:1."""
    aspect = min(max(images.shape[2] / images.shape[3], 1 / 16), 16)
    return resize(images, *(max(16, round(math.sqrt(area * ratio))) for ratio in (aspect, 1 / aspect)))


def limit_area(images: Tensor, max_pixels: int) -> Tensor:
    """Convert N x C x H x W `images` to float32, and apply `resize_to_area` with an area of at most `max_pixels`."""
    return resize_to_area(images.float(), min(images.shape[2] * images.shape[3], max_pixels))


def downsample_pixels(pixels: Tensor, max_pixels: int, mode: Interpolation = "bilinear") -> Tensor:
    """Downsample an image without allocating a full-resolution float copy on the CPU.

    Args:
        pixels: 3 x H x W, as uint8, uint16, or float in [0, 1].
        max_pixels: The maximum area of the result, which keeps the aspect ratio. A smaller image keeps its size.
        mode: "bicubic" blurs less.

    Returns:
        1 x 3 x h x w float32 in [0, 1].
    """
    _, height, width = pixels.shape
    scale = min(1.0, math.sqrt(max_pixels / (height * width)))
    new_height, new_width = (min(max(1, int(length * scale)), max_pixels) for length in (height, width))
    if pixels.dtype == torch.uint8 and pixels.is_cpu:  # torch resizes uint8 several times faster than float.
        return convert_to_float(resize(pixels[None], new_height, new_width, mode=mode)).contiguous()
    row_count = math.ceil(STRIP_PIXELS / width) if pixels.is_cpu else height
    strips = (convert_to_float(strip).float()[None] for strip in pixels.split(row_count, 1))
    narrowed = torch.cat([resize(strip, strip.shape[2], new_width, mode=mode) for strip in strips], 2)
    return resize(narrowed, new_height, new_width, mode=mode).clamp_(0, 1).contiguous()
