"""Decide on which frames of a stream the base model runs."""

import torch
from torch import Tensor

from drn_adapter.blocks.haze.thumbnail import BLACK_LEVEL
from drn_adapter.inference.keyframes import MIN_INFLUENCE
from drn_adapter.inference.surrogate import pool_cells

# The unit of these is the absolute difference between cells in [0, 1].
MIN_CUT_THRESHOLD = 0.02
MAX_CUT_THRESHOLD = 0.12
CUT_RATIO = 4  # Between those bounds, the threshold is this multiple of the previous frame difference.
MAX_STALENESS = 0.6  # The product of a keyframe's age in frames, its influence, and the scene's drift from it.
INFLUENCE_FLOOR = 0.6  # In that product. Only a keyframe can show that an untrusted model has become trusted.
URGENT_STALENESS = 3  # A larger one, as in a fade, overrides the budget.
MIN_KEYFRAME_INTERVAL = 12
CHANGED_FRACTION = 0.4  # Of the active area. A change of fewer cells is a moving object.
MIN_ACTIVE_FRACTION = 0.25  # A portrait video covers 0.32 of a 16:9 frame.


class KeyframeScheduler:
    """Detects scene cuts, and requests a keyframe sooner the further the scene has drifted from the last one."""

    def __init__(self) -> None:
        self.settings: object = None
        self.previous_cells: Tensor | None = None
        self.keyframe_cells: Tensor | None = None
        self.frame_difference = 0.0
        self.keyframe_age = 0
        self.active_fraction = 1.0  # Of the last keyframe's area, excluding black bars.

    def update(
        self,
        probe: Tensor,
        settings: object,
        influence: Tensor | None,
        keyframe_influence: float,
        budget_interval: float,
    ) -> tuple[bool, bool]:
        """Advance by one frame. This is a stream's only host synchronization between keyframes.

        Args:
            probe: The frame, as 1 x 3 x h x w float32 of at most `PROBE_PIXELS`.
            settings: Any value whose change counts as a cut, such as the frame's size.
            influence: The previous frame's, as from `compute_influence`, or `None` for the first frame.
            keyframe_influence: That of the last `Keyframe`, whose resolution may be too low for a higher one.
            budget_interval: The number of frames whose budget covers the cost of the last keyframe.

        Returns:
            Whether the frame starts a new shot, and whether a keyframe is due. It stays due until `mark_keyframe`.
        """
        cells = pool_cells(probe)
        previous = cells if self.previous_cells is None else self.previous_cells
        keyframe = cells if self.keyframe_cells is None else self.keyframe_cells
        differences = (cells - torch.cat([previous, keyframe])).abs().amax(1).flatten(1).sort().values
        changed_count = int(CHANGED_FRACTION * self.active_fraction * differences.shape[1])
        histogram_difference = (cells.flatten(2).sort().values - keyframe.flatten(2).sort().values).abs().mean()
        influence = cells.new_ones(()) if influence is None else influence.to(cells.dtype)
        scalars = torch.cat([differences[:, -changed_count], torch.stack([histogram_difference, influence])])
        difference, cell_drift, histogram_drift, frame_influence = scalars.tolist()
        # Drift must show both in the cells, unlike a moving object, and in the histogram, unlike a pan.
        drift = min(cell_drift, histogram_drift / self.active_fraction)

        threshold = min(MAX_CUT_THRESHOLD, max(MIN_CUT_THRESHOLD, CUT_RATIO * self.frame_difference))
        is_cut = settings != self.settings or difference > threshold
        self.settings = settings
        self.previous_cells = cells
        self.frame_difference = difference
        self.keyframe_age += 1
        if is_cut:
            self.invalidate_keyframe()
        staleness = self.keyframe_age * max(frame_influence, INFLUENCE_FLOOR) * drift
        is_too_coarse = frame_influence > keyframe_influence + MIN_INFLUENCE
        min_interval = max(MIN_KEYFRAME_INTERVAL, 0 if staleness > URGENT_STALENESS else budget_interval)
        is_stale = self.keyframe_age >= min_interval and (staleness > MAX_STALENESS or is_too_coarse)
        return is_cut, is_stale or self.keyframe_cells is None

    def mark_keyframe(self) -> None:
        """Record that the base model runs on the latest frame."""
        assert self.previous_cells is not None
        self.keyframe_cells = self.previous_cells
        self.keyframe_age = 0
        nonblack_mask = self.keyframe_cells[0].amax(0) > BLACK_LEVEL
        active_mask = nonblack_mask.any(0, keepdim=True) & nonblack_mask.any(1, keepdim=True)
        self.active_fraction = max(active_mask.float().mean().item(), MIN_ACTIVE_FRACTION)

    def invalidate_keyframe(self) -> None:
        """Make a keyframe due."""
        self.keyframe_cells = None
