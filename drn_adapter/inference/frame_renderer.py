"""Dehaze the downsampled frames of one shot from its keyframes, without host synchronization."""

from typing import NamedTuple

from torch import Tensor, nn

from drn_adapter.adapter.adapted_model import AdaptedModel
from drn_adapter.blocks.haze.block import Analysis, HazeBlock
from drn_adapter.inference.cuda_graphs import call_with_cuda_graph
from drn_adapter.inference.guided_upsampling import AffineCoefficients, fit_coefficients
from drn_adapter.inference.keyframes import Keyframe, compute_influence
from drn_adapter.inference.motion import estimate_shift
from drn_adapter.inference.surrogate import Surrogate, pool_cells
from drn_adapter.inference.temporal_filters import (
    BrightnessState,
    CoefficientState,
    filter_brightness,
    filter_coefficients,
    shift_coefficients,
)

ESTIMATOR_INTERVAL_FRAMES = 3
NEGLIGIBLE_INFLUENCE = 1e-3
VARIANCE_EPSILON = 5e-6  # Downsampling to `PROBE_PIXELS` leaves little noise, and weakens texture.
# The weights of the latest values in the exponential moving averages over frames.
KEYFRAME_RATE = 0.3
TRUST_RATE = 0.25


class RenderState(NamedTuple):
    """The tensors that pass from one frame to the next.

    Attributes:
        surrogate: Moves towards `target_surrogate` gradually, so that a keyframe causes no flicker.
        trust: 1 x 2. It moves towards `target_trust` likewise.
        target_surrogate: The latest keyframe's.
        target_trust: The latest keyframe's, which then follows `frame_trust` at the median rate of the cells.
        trust_offset: The latest keyframe's.
        influence: As from `compute_influence`, for `target_trust`.
        cells: The last frame, as from `pool_cells`.
        analysis: That of the last analyzed frame, whose maps then move with the camera.
        frame_trust: The trust in the surrogate's output for that frame plus `trust_offset`, if it was computed.
    """

    surrogate: Surrogate
    trust: Tensor
    target_surrogate: Surrogate
    target_trust: Tensor
    trust_offset: Tensor
    influence: Tensor | None = None
    cells: Tensor | None = None
    analysis: Analysis | None = None
    frame_trust: Tensor | None = None
    coefficients: CoefficientState | None = None
    brightness: BrightnessState | None = None


class RenderOptions(NamedTuple):
    """The host values that decide which kernels a frame runs. `strength` is the output block's."""

    runs_surrogate: bool
    runs_estimator: bool
    tracks_trust: bool
    strength: float


class FrameRenderer:
    """A stateful callable for the frames of the shot that starts with `keyframe`."""

    def __init__(self, adapted: AdaptedModel, block: HazeBlock | None, keyframe: Keyframe) -> None:
        self.adapted = adapted
        self.block = block
        self.keyframe = keyframe
        self.state = RenderState(
            keyframe.surrogate, keyframe.trust, keyframe.surrogate, keyframe.trust, keyframe.trust_offset
        )
        self.influence = keyframe.influence
        self.frame_count = 0

    def set_keyframe(self, keyframe: Keyframe) -> None:
        """Move towards a later `keyframe` of the same shot."""
        self.state = self.state._replace(
            target_surrogate=keyframe.surrogate,
            target_trust=keyframe.trust,
            trust_offset=keyframe.trust_offset,
            frame_trust=None,
        )
        self.keyframe = keyframe

    def __call__(self, hazy: Tensor) -> AffineCoefficients:
        """Return the coefficients that dehaze the next frame, 1 x 3 x h x w float32 of at most `PROBE_PIXELS`."""
        self.influence += KEYFRAME_RATE * (self.keyframe.influence - self.influence)
        options = RenderOptions(
            runs_surrogate=max(self.influence, self.keyframe.influence) > NEGLIGIBLE_INFLUENCE,
            runs_estimator=self.frame_count % ESTIMATOR_INTERVAL_FRAMES == 0,
            tracks_trust=self.keyframe.influence > NEGLIGIBLE_INFLUENCE,
            strength=self.block.strength if self.block else 1,
        )
        self.frame_count += 1
        module = self.block or self.adapted.blocks
        self.state, coefficients = call_with_cuda_graph(_render_frame, module, hazy, self.state, options)
        return coefficients


def _render_frame(
    module: nn.Module, hazy: Tensor, state: RenderState, options: RenderOptions
) -> tuple[RenderState, AffineCoefficients]:
    """Return the next state and the result. Unless `module` is a `HazeBlock`, the surrogate approximates it too."""
    block = module if isinstance(module, HazeBlock) else None
    pairs = zip(state.surrogate, state.target_surrogate, strict=True)
    state = state._replace(surrogate=Surrogate(*(current.lerp(target, KEYFRAME_RATE) for current, target in pairs)))
    cells = pool_cells(hazy)
    dehazed = state.surrogate.predict(hazy, cells) if options.runs_surrogate else hazy
    if block:
        analysis, frame_trust, target_trust = state.analysis, state.frame_trust, state.target_trust
        shift = estimate_shift(cells if state.cells is None else state.cells, cells)
        if analysis is None or options.runs_estimator:
            analysis = block.analyze(hazy)
            if options.tracks_trust:
                frame_trust = (block.predict_trust(analysis, dehazed) + state.trust_offset).clamp(0, 1)
        else:
            analysis = analysis._replace(maps=shift_coefficients(analysis.maps, shift))
        coefficients, scene_rate = filter_coefficients(state.coefficients, analysis.maps, analysis.hazy, shift)
        if frame_trust is not None:
            target_trust = target_trust.lerp(frame_trust, scene_rate)
        state = state._replace(
            trust=state.trust.lerp(target_trust, TRUST_RATE),
            target_trust=target_trust,
            cells=cells,
            analysis=analysis,
            frame_trust=frame_trust,
            coefficients=coefficients,
        )
        dehazed = block.render(dehazed, hazy, analysis._replace(maps=coefficients.maps), state.trust, denoise=False)
    brightness, dehazed = filter_brightness(state.brightness, dehazed, hazy)
    state = state._replace(brightness=brightness, influence=compute_influence(block, state.target_trust))
    return state, fit_coefficients(hazy, dehazed, VARIANCE_EPSILON)
