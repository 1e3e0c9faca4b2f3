"""Run a model on a path, PIL image, array or tensor of any size."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from drn_adapter.adapter.adapted_model import AdaptedModel
from drn_adapter.blocks.base import disable_autocast
from drn_adapter.blocks.haze.block import HazeBlock
from drn_adapter.errors import (
    ConfigurationError,
    DataError,
    ModelError,
    format_exception_summary,
    reraise_out_of_memory,
)
from drn_adapter.inference.guided_upsampling import apply_coefficients_to_pixels, fit_coefficients
from drn_adapter.inference.heap import trim_heap_periodically
from drn_adapter.media.image import DecodedImage
from drn_adapter.media.image_reading import decode_pil_image, read_image
from drn_adapter.media.image_writing import ResultImage
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from drn_adapter.ops.dtypes import check_pixel_values, convert_from_float, convert_to_float
from drn_adapter.ops.resizing import downsample_pixels
from drn_adapter.ops.transfer import transfer_pixels

MAX_FULL_RESOLUTION_PIXELS = 2_100_000  # Includes 1080p.
DOWNSAMPLED_PIXELS = 512 * 512  # Large dehazers need about 0.5 GB at this size.
PROBE_PIXELS = 256 * 144  # The smallest input whose output predicts the trust in a larger one.
MIN_PIXEL_LIMIT = 64 * 64


def dehaze_image(model: nn.Module, image: Any, max_pixels: int | None = None) -> Any:
    """Dehaze an image of any supported type.

    Args:
        model: Maps 1 x 3 x H x W RGB in [0, 1] to the same shape.
        image: Any input of `map_pixels`.
        max_pixels: As for `dehaze_pixels`.

    Returns:
        The dehazed image, of the same type, size and dtype. A path gives a PIL image.
    """
    max_pixels = validate_max_pixels(max_pixels)
    return map_pixels(lambda pixels: dehaze_pixels(model, pixels, max_pixels), image)


@torch.no_grad()
def dehaze_pixels(model: nn.Module, pixels: Tensor, max_pixels: int | None = None) -> Tensor:
    """Dehaze one tensor, with guided upsampling if it is too large for the model.

    Args:
        model: Maps 1 x 3 x H x W RGB in [0, 1] to the same shape.
        pixels: 3 x H x W RGB, as uint8, uint16 or floats in [0, 1].
        max_pixels: The maximum H * W of the model's input. With `None`, an image above `MAX_FULL_RESOLUTION_PIXELS`
            is downsampled to `DOWNSAMPLED_PIXELS`, or to `PROBE_PIXELS` for a base model that is not trusted.

    Returns:
        3 x H x W pixels with the dtype and device of `pixels`.

    Raises:
        ModelError: The model fails, or returns non-finite values.
    """
    uploaded = transfer_pixels(pixels, get_device_and_dtype(model)[0])
    if pixels[0].numel() <= (max_pixels or MAX_FULL_RESOLUTION_PIXELS):
        dehazed = run_model(model, convert_to_float(uploaded)[None].contiguous())
        return transfer_pixels(convert_from_float(dehazed[0], pixels.dtype), pixels.device)
    hazy = downsample_pixels(uploaded, max_pixels or DOWNSAMPLED_PIXELS)
    with trim_heap_periodically() if hazy.is_cpu else nullcontext():
        estimate = None if max_pixels else _render_estimate_if_untrusted(model, hazy)
        dehazed = run_model(model, hazy).float() if estimate is None else estimate
    return transfer_pixels(apply_coefficients_to_pixels(uploaded, fit_coefficients(hazy, dehazed)), pixels.device)


def run_model(model: nn.Module, hazy: Tensor) -> Tensor:
    """Call `model` on 1 x 3 x H x W RGB, and raise `ModelError` if it fails or returns non-finite values."""
    try:
        dehazed: Tensor = model(hazy)
    except RuntimeError as error:
        hint = f"If {hazy.shape[3]} x {hazy.shape[2]} is too large for the model, lower max_pixels."
        error.add_note(hint)
        reraise_out_of_memory(error)
        raise ModelError(
            f"The model failed with {format_exception_summary(error)}. {hint}", parameters=["max_pixels"]
        ) from error
    if not dehazed.isfinite().all():
        raise ModelError(
            "The model returned NaN or infinity. Check the base model on this image: some models fail on constant "
            "images or in half precision."
        )
    return dehazed


def map_pixels(transform: Callable[[Tensor], Tensor], image: Any) -> Any:
    """Apply a transform to the RGB channels of an image, preserving its alpha and metadata.

    Args:
        transform: Maps 3 x H x W pixels to the same shape and dtype.
        image: A path, a PIL image, an array (H x W, or H x W x C with 1, 3 or 4 channels) or a tensor (3 x H x W or
            N x 3 x H x W). Arrays and tensors are uint8, uint16 or floats in [0, 1].

    Returns:
        An image of the same type. A path gives a PIL image.

    Raises:
        DataError: `image` has an unsupported type, shape, dtype or range, or cannot be decoded.
    """
    if isinstance(image, str | os.PathLike | Image.Image):
        decoded = decode_pil_image(image) if isinstance(image, Image.Image) else read_image(image)
        return ResultImage.from_decoded(replace(decoded, pixels=transform(decoded.pixels)))
    if isinstance(image, np.ndarray):
        if not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))):
            raise DataError(f"image must be an H x W, H x W x 3 or H x W x 4 array, got shape {image.shape}.")
        decoded = DecodedImage.from_array(image)
        _check_image_tensor(decoded.pixels)
        return replace(decoded, pixels=transform(decoded.pixels)).to_array()
    if isinstance(image, Tensor):
        _check_image_tensor(image)
        return torch.stack(list(map(transform, image))) if image.ndim == 4 else transform(image).contiguous()
    raise DataError(f"image must be a path, PIL image, array or tensor, got {type(image).__name__}.")


def validate_max_pixels(max_pixels: Any) -> int | None:
    """Validate a `max_pixels` argument.

    Args:
        max_pixels: `None`, or a real number of at least `MIN_PIXEL_LIMIT`. `math.inf` disables downsampling.

    Returns:
        `None`, or the value as an int.

    Raises:
        ConfigurationError: The value is not a number, or is too small.
    """
    if max_pixels is None:
        return None
    if not (isinstance(max_pixels, Real) and float(max_pixels) >= MIN_PIXEL_LIMIT):
        raise ConfigurationError(
            f"max_pixels must be at least {MIN_PIXEL_LIMIT}, got {max_pixels!r}. It is width times height: "
            "1000000 for one megapixel.",
            parameters=["max_pixels"],
        )
    return int(min(float(max_pixels), 2.0**50))


def _render_estimate_if_untrusted(model: nn.Module, hazy: Tensor) -> Tensor | None:
    """Return the output block's result for `hazy`, unless the base model's output for a smaller copy has any weight."""
    adapted = next((module for module in model.modules() if isinstance(module, AdaptedModel)), None)
    if adapted is None or adapted.declared_class.forward is not AdaptedModel.forward:
        return None
    block = adapted.output_block
    has_hooks = adapted._forward_hooks or adapted._forward_pre_hooks
    if has_hooks or not isinstance(block, HazeBlock) or block.strength * block.weight != 1:
        return None
    probe = downsample_pixels(hazy[0], PROBE_PIXELS)
    output = run_model(RGBModelWrapper(adapted.base, adapted.io), probe).float()
    with disable_autocast(hazy.device):
        trust = block.predict_trust(block.analyze(probe), output)
        return None if trust.any() else block.render(hazy, hazy, block.analyze(hazy), trust, denoise=True)


def _check_image_tensor(image: Tensor) -> None:
    if image.ndim not in (3, 4) or image.shape[-3] != 3 or not image.numel():
        raise DataError(f"image must be a non-empty 3 x H x W or N x 3 x H x W tensor, got shape {tuple(image.shape)}.")
    check_pixel_values(image)
