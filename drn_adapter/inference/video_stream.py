"""Temporally stable video dehazing: the output block runs on every frame, and the base model on keyframes."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from drn_adapter.adapter.adapted_model import AdaptedModel
from drn_adapter.blocks.base import disable_autocast
from drn_adapter.blocks.haze.block import HazeBlock
from drn_adapter.inference.dehaze import PROBE_PIXELS, map_pixels, validate_max_pixels
from drn_adapter.inference.frame_renderer import FrameRenderer
from drn_adapter.inference.guided_upsampling import apply_coefficients_to_pixels
from drn_adapter.inference.keyframe_scheduler import KeyframeScheduler
from drn_adapter.inference.keyframes import FRAME_INTERPOLATION, Keyframe, compute_keyframe
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.precision import AutocastWrapper, Precision
from drn_adapter.ops.resizing import downsample_pixels
from drn_adapter.ops.transfer import transfer_pixels
from drn_adapter.threads import submit_background_task

DEFAULT_MAX_PIXELS = 1_000_000  # Includes 720p.
# The base model's default budget on a CPU, as `CostCounter` counts. Two cores take about a second for 100e9.
BUDGET_PER_FRAME = 1.2e9
MAX_CALL_COST = 160e9


class FrameStream:
    """A stateful callable that dehazes the frames of one video, in order, on the model's device.

    Each frame is downsampled, dehazed and restored to full resolution by guided upsampling. Between keyframes
    a `Surrogate` approximates the base model, and any output block other than a `HazeBlock`.

    Args:
        adapted: The model, which several streams may share.
        max_pixels: The maximum H * W of the base model's input. `None` means `DEFAULT_MAX_PIXELS`, and on a CPU also
            the limits `BUDGET_PER_FRAME` and `MAX_CALL_COST`.
        realtime: Whether keyframes after the first run in a background thread. The results then depend on timing.
        precision: The base model's precision. "auto" is float32, since keyframes are too few to amortize autotuning.
    """

    def __init__(
        self,
        adapted: AdaptedModel,
        max_pixels: int | None = None,
        realtime: bool = False,
        precision: Precision = "auto",
    ) -> None:
        self.adapted = adapted
        self.block = adapted.output_block if isinstance(adapted.output_block, HazeBlock) else None
        self.model = AutocastWrapper(RGBModelWrapper(adapted.base if self.block else adapted, adapted.io), precision)
        self.max_pixels = validate_max_pixels(max_pixels)
        self.realtime = realtime
        self.scheduler = KeyframeScheduler()
        self.pending: Future[Keyframe] | None = None
        self.renderer: FrameRenderer | None = None

    def __call__(self, frame: Any) -> Any:
        """Dehaze the next frame. The input and output types are those of `map_pixels`."""
        return map_pixels(self.dehaze_pixels, frame)

    @torch.no_grad()
    def dehaze_pixels(self, pixels: Tensor) -> Tensor:
        """Dehaze the next frame.

        Args:
            pixels: 3 x H x W RGB, as uint8, uint16 or floats in [0, 1].

        Returns:
            3 x H x W pixels with the dtype and device of `pixels`.

        Raises:
            ModelError: The base model failed on this frame or, with `realtime`, on an earlier one.
        """
        return self.submit_frame(pixels)()

    @torch.no_grad()
    def submit_frame(self, pixels: Tensor) -> Callable[[], Tensor]:
        """Advance by one frame, and return a function that gives the result of `dehaze_pixels`.

        On a CPU, that function does the full-resolution work, which a caller can so skip or move to another thread.
        On any other device, the work is done before this method returns.
        """
        device, _ = get_device_and_dtype(self.adapted.blocks)
        uploaded = transfer_pixels(pixels, device)
        with disable_autocast(device):
            probe = downsample_pixels(uploaded, PROBE_PIXELS, FRAME_INTERPOLATION)
            coefficients = self._update_renderer(uploaded, probe)(probe)
            if uploaded.is_cpu and pixels.is_cpu:
                return functools.partial(apply_coefficients_to_pixels, pixels, coefficients)
            result = transfer_pixels(apply_coefficients_to_pixels(uploaded, coefficients), pixels.device)
        return lambda: result

    def _update_renderer(self, pixels: Tensor, probe: Tensor) -> FrameRenderer:
        """Reset the renderer at a scene cut, and pass it any new keyframe."""
        has_budget = pixels.is_cpu and self.max_pixels is None
        keyframe = self.renderer.keyframe if self.renderer else None
        is_cut, needs_keyframe = self.scheduler.update(
            probe,
            settings=(pixels.shape, self.adapted.strength),
            influence=self.renderer.state.influence if self.renderer else None,
            keyframe_influence=keyframe.influence if keyframe else 1,
            budget_interval=keyframe.cost / BUDGET_PER_FRAME if keyframe and has_budget else 0,
        )
        limits = self.max_pixels or DEFAULT_MAX_PIXELS, MAX_CALL_COST if has_budget else math.inf
        run_keyframe = functools.partial(compute_keyframe, self.model, self.block, *limits, hazy=probe)
        if self.renderer is None or (is_cut and not self.realtime):
            self.renderer = FrameRenderer(self.adapted, self.block, run_keyframe(pixels))
            self.scheduler.mark_keyframe()
            return self.renderer
        if is_cut:
            self.renderer = FrameRenderer(self.adapted, self.block, self.renderer.keyframe)
            if self.pending and not self.pending.done():  # Its frame belongs to the previous shot, or was a flash.
                self.pending.cancel()
                self.pending = None
        if self.pending and self.pending.done():
            finished, self.pending = self.pending, None
            if finished.exception():
                self.scheduler.invalidate_keyframe()
            self.renderer.set_keyframe(finished.result())
        if needs_keyframe and not self.pending:
            if self.realtime:
                self.pending = _submit_keyframe(run_keyframe, pixels.clone())
            else:
                self.renderer.set_keyframe(run_keyframe(pixels))
            self.scheduler.mark_keyframe()
        return self.renderer


def _submit_keyframe(run_keyframe: Callable[[Tensor], Keyframe], pixels: Tensor) -> Future[Keyframe]:
    """Call `run_keyframe` on the worker thread. The caller's CUDA stream orders it with the frames' kernels."""
    context = torch.cuda.stream(torch.cuda.current_stream(pixels.device)) if pixels.is_cuda else nullcontext()

    def run_in_context() -> Keyframe:
        with context:
            return run_keyframe(pixels)

    return submit_background_task(run_in_context)
