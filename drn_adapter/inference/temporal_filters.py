"""Recursive filters that remove flicker from a stream. They cause no host synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor

from drn_adapter.blocks.haze.rendering import Coefficients
from drn_adapter.blocks.haze.thumbnail import resample
from drn_adapter.inference.motion import shift_maps
from drn_adapter.inference.surrogate import pool_cells, upsample_cells
from drn_adapter.ops.color import to_gray

NOISE_LEVEL = 1.5 / 255  # A smaller change of a cell is sensor noise or exposure jitter.
MOTION_LEVEL = 1 / 255  # The mean change of a neighborhood, above the noise, at which the rate is highest.
FULL_RATE_SHIFT = 0.1  # The camera motion, in cells per frame, at which all cells have the highest rate.
NEIGHBORHOOD_RADIUS = 0.12  # A fraction of the frame's side.
MAX_RATE = 0.7
IDLE_RATE = 0.1
ACTIVITY_DECAY = 0.85
BRIGHTNESS_DAMPING = 0.7  # The fraction of a brightness step that is compensated.
MAX_BRIGHTNESS_OFFSET = 6 / 255
MAX_STEP_RATIO = 8
REGION_RADIUS = 0.2
TREND_RATE = 0.3  # The weight of the latest brightness step in their moving average.


class CoefficientState(NamedTuple):
    """The filtered maps, the cells of the image that they belong to, and each cell's recent motion in [0, 1]."""

    maps: Coefficients
    reference: Tensor
    activity: Tensor


class BrightnessState(NamedTuple):
    """The brightness of each cell of the last result, the offset that was added to it, and its average recent step."""

    brightness: Tensor
    offset: Tensor
    trend: Tensor


def shift_coefficients(maps: Coefficients, shift: Tensor) -> Coefficients:
    """Apply `shift_maps` to all of `maps`."""
    return maps.transform_planes(lambda planes: shift_maps(planes, shift))


def filter_coefficients(
    state: CoefficientState | None, maps: Coefficients, thumbnail: Tensor, shift: Tensor
) -> tuple[CoefficientState, Tensor]:
    """Smooth the estimator's maps over time, at a rate that follows the local motion.

    An object that crosses a static scene perturbs all maps, so a cell keeps its values until its own neighborhood
    changes. Once nothing moves, all cells converge to the current maps.

    Args:
        state: The previous frame's, or `None` at the start of a shot.
        maps: Those of the next frame.
        thumbnail: That frame at 1 x 3 x S x S, aligned with `maps`.
        shift: The camera's motion since the previous frame, as from `estimate_shift`. The filtered maps follow it.

    Returns:
        The next state, and the median rate of the cells, which suits a value that affects the whole frame.
    """
    cells = pool_cells(thumbnail)
    previous_maps, reference, activity = state or (maps, cells, torch.zeros_like(cells[:, :1]))
    change = ((cells - reference).abs().amax(1, keepdim=True) - NOISE_LEVEL).relu()
    motion = resample(change, change.shape[2], NEIGHBORHOOD_RADIUS) / MOTION_LEVEL
    activity = motion.maximum(shift.norm() / FULL_RATE_SHIFT).clamp_max(1).maximum(ACTIVITY_DECAY * activity)
    rate = (MAX_RATE * activity).maximum(IDLE_RATE * (1 - 2 * activity.amax()))
    pairs = zip(shift_coefficients(previous_maps, shift), maps, strict=True)
    maps = Coefficients(*(previous.lerp(current, rate) for previous, current in pairs))
    median_rate = rate.flatten().sort().values[rate.numel() // 2]
    return CoefficientState(maps, reference.lerp(cells, rate), activity), median_rate


def filter_brightness(state: BrightnessState | None, dehazed: Tensor, hazy: Tensor) -> tuple[BrightnessState, Tensor]:
    """Damp small changes of regional brightness, from auto-exposure or camera shake, which dehazing amplifies.

    A steady change, as in a pan, passes without lag.

    Args:
        state: The previous frame's, or `None` at the start of a shot.
        dehazed: The next frame's result, 1 x 3 x h x w RGB in [0, 1].
        hazy: That frame, of the same shape.

    Returns:
        The next state, and `dehazed` with an offset.
    """
    brightness = pool_cells(to_gray(dehazed))
    previous_brightness, offset, trend = state or (brightness, *brightness.new_zeros(2, *brightness.shape))
    step = brightness - previous_brightness
    # Where most cells are static, the others show a moving object, and must not affect their region.
    max_step = MAX_STEP_RATIO * step.abs().flatten().sort().values[step.numel() * 3 // 5]
    step = resample(step.clamp(-max_step, max_step), step.shape[2], REGION_RADIUS)
    # With these bounds, black cells stay black, and an identity model leaves frames unchanged.
    max_offset = brightness.clamp(0, MAX_BRIGHTNESS_OFFSET).minimum((dehazed - hazy).abs().mean())
    offset = (BRIGHTNESS_DAMPING * (offset + trend - step)).clamp(-max_offset, max_offset)
    state = BrightnessState(brightness, offset, trend.lerp(step, TREND_RATE))
    return state, dehazed + upsample_cells(offset, hazy.shape)
