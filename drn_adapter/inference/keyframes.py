"""Run the base model on one frame of a stream, at the lowest resolution that keeps its result."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drn_adapter.blocks.haze.block import HazeBlock
from drn_adapter.errors import ModelError
from drn_adapter.inference.dehaze import PROBE_PIXELS, run_model
from drn_adapter.inference.surrogate import Surrogate, pool_cells
from drn_adapter.model.cost import CostCounter
from drn_adapter.ops.resizing import Interpolation, downsample_pixels, resize

FRAME_INTERPOLATION: Interpolation = "bicubic"  # The blur of "bilinear" lowers local contrast, and resembles haze.
# The input areas above `PROBE_PIXELS`, each with the error that justifies it. That is the root mean square change, of a
# result in [0, 1], between the two areas before it.
RESOLUTION_STEPS = ((3 * PROBE_PIXELS, 0.008), (math.inf, 0.016))
MIN_INFLUENCE = 0.2  # The smallest weight of the base model, or change of it, that justifies more model calls.


class Keyframe(NamedTuple):
    """The result of running the base model on one frame.

    Attributes:
        surrogate: Predicts its output on the following frames.
        trust: 1 x 2, as from `HazeBlock.predict_trust`.
        trust_offset: `trust` minus the trust in the surrogate's output for the same frame.
        influence: The weight of its output in the result.
        cost: That of all its calls, as from `CostCounter`.
    """

    surrogate: Surrogate
    trust: Tensor
    trust_offset: Tensor
    influence: float
    cost: float


@torch.no_grad()
def compute_keyframe(
    model: nn.Module, block: HazeBlock | None, max_pixels: int, max_call_cost: float, pixels: Tensor, hazy: Tensor
) -> Keyframe:
    """Run the base model at `PROBE_PIXELS`, and at larger sizes for as long as that changes the result.

    Args:
        model: The base model. It maps 1 x 3 x H x W RGB in [0, 1] to the same shape.
        block: The output block that follows `model`, or `None`.
        max_pixels: The maximum H * W of the model's input.
        max_call_cost: The maximum cost of a call above `PROBE_PIXELS`.
        pixels: The frame: 3 x H x W RGB, as uint8, uint16 or floats in [0, 1].
        hazy: The frame, downsampled to `PROBE_PIXELS` with `FRAME_INTERPOLATION`.
    """
    areas = []
    analysis = block.analyze(hazy) if block else None

    def compute_residual(area: int) -> Tensor:
        areas.append(area)
        inputs = downsample_pixels(pixels, area, FRAME_INTERPOLATION)
        try:
            return run_model(model, inputs).float().clamp(0, 1) - inputs
        except ModelError:
            # A model that normalizes its input returns NaN for a constant frame, such as the black one before a fade.
            if torch.equal(inputs.amin((2, 3)), inputs.amax((2, 3))):
                return torch.zeros_like(inputs)
            raise

    def predict_trust(output: Tensor) -> Tensor:
        return block.predict_trust(analysis, output) if block and analysis else output.new_ones(1, 2)

    def apply_residual(residual: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return the model's output at the size of `hazy`, the trust in it, and its influence."""
        output = hazy + resize(residual, *hazy.shape[2:], mode=FRAME_INTERPOLATION)
        trust = predict_trust(output)
        return output, trust, compute_influence(block, trust).item()

    max_pixels = min(max_pixels, pixels[0].numel())
    area = min(max_pixels, PROBE_PIXELS)
    with CostCounter() as counter:
        residual = compute_residual(area)
    cost_per_pixel = counter.cost / area
    output, trust, influence = apply_residual(residual)
    coarser_residual = None
    for step_area, min_error in RESOLUTION_STEPS:
        next_area = int(min(step_area, max_pixels))
        if next_area == area or next_area * cost_per_pixel > max_call_cost or influence < MIN_INFLUENCE:
            break
        coarser_residual = compute_residual(area // 4) if coarser_residual is None else coarser_residual
        error = (pool_cells(residual) - pool_cells(coarser_residual)).square().mean().sqrt().item()
        if influence * error < min_error:
            break
        area, coarser_residual, residual = next_area, residual, compute_residual(next_area)
        output, trust, influence = apply_residual(residual)
    surrogate = Surrogate.fit(hazy, output)
    trust_offset = trust - predict_trust(surrogate.predict(hazy, surrogate.cells))
    return Keyframe(surrogate, trust, trust_offset, influence, cost_per_pixel * sum(areas))


def compute_influence(block: HazeBlock | None, trust: Tensor) -> Tensor:
    """Return the scalar weight of the base model's output in the result of `block`, under the 1 x 2 `trust`."""
    return (1 - block.strength * block.weight[0] * (1 - trust.amax())).abs() if block else trust.amax()
