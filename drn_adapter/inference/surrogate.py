"""A per-pixel linear model that predicts the base model's output between keyframes.

Its features are local and move with the scene, so it needs no motion estimation, and causes no ghosting.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from drn_adapter.blocks.haze.rendering import apply_box_filter
from drn_adapter.blocks.haze.thumbnail import build_resampling_matrix
from drn_adapter.ops.resizing import resize

CELL_COUNT = 32  # Along each axis.
RIDGE_WEIGHT = 5e-6
SIMILARITY_SCALE = 0.03  # The difference from the keyframe at which a cell's `error` no longer applies.


class Surrogate(NamedTuple):
    """A ridge regression of the base model's residual on local features of one keyframe.

    Attributes:
        weights: 3 x F, from the features to the residual.
        cells: The keyframe, as from `pool_cells`.
        error: The regression's error in each cell. It is added back where a frame still resembles the keyframe.
    """

    weights: Tensor
    cells: Tensor
    error: Tensor

    @classmethod
    def fit(cls, hazy: Tensor, output: Tensor) -> Surrogate:
        """Fit to a keyframe and the base model's output for it, both 1 x 3 x h x w float32 RGB in [0, 1]."""
        cells = pool_cells(hazy)
        features = _extract_features(hazy, cells)
        residual = (output - hazy)[0].flatten(1)
        # On a flat frame the features are collinear, and float32 rounding errors in the Gram matrix exceed the ridge.
        dtype = torch.float32 if hazy.is_mps else torch.float64  # MPS has no float64.
        design = features.to(dtype)
        ridge = RIDGE_WEIGHT * design.shape[1] * torch.eye(len(design), device=hazy.device, dtype=dtype)
        weights = torch.linalg.solve_ex(design @ design.T + ridge, design @ residual.T.to(dtype)).result.T.float()
        return cls(weights, cells, pool_cells((residual - weights @ features).view(hazy.shape)))

    def predict(self, hazy: Tensor, cells: Tensor) -> Tensor:
        """Predict the base model's output for 1 x 3 x h x w `hazy`, whose `cells` are from `pool_cells`."""
        difference = apply_box_filter((cells - self.cells).abs().amax(1, keepdim=True))
        error = self.error * (1 - difference / SIMILARITY_SCALE).relu()
        residual = (self.weights @ _extract_features(hazy, cells)).view(hazy.shape)
        return hazy + residual + upsample_cells(error, hazy.shape)


def pool_cells(images: Tensor) -> Tensor:
    """Resize N x C x h x w `images` to N x C x `CELL_COUNT` x `CELL_COUNT`."""
    return resize(images, CELL_COUNT, CELL_COUNT)


def upsample_cells(cells: Tensor, shape: torch.Size, radius: float = 0.0) -> Tensor:
    """Interpolate `cells` to the height and width of `shape`, low-pass filtered over `radius`, a fraction of a side."""
    row_weights, column_weights = (build_resampling_matrix(cells, size, radius) for size in shape[2:])
    return row_weights @ (cells @ column_weights.T)


def _extract_features(hazy: Tensor, cells: Tensor) -> Tensor:
    """Return F x (h * w): color at three scales, texture, the dark channel, the row, and products that act as gains."""
    color = hazy - 0.5
    gray = color.mean(1, keepdim=True)
    fine = 4 * (gray - apply_box_filter(gray))
    dark_channel = color.amin(1, keepdim=True)
    context = torch.cat([cells - 0.5, (pool_cells(fine.abs()) + 0.01).log() / 8 + 0.4], 1)
    context = upsample_cells(context, hazy.shape, radius=0.1)
    local_gray = context[:, :3].mean(1, keepdim=True)
    rows = torch.linspace(-0.3, 0.3, hazy.shape[2], device=hazy.device, dtype=hazy.dtype)[:, None].expand_as(gray)
    gains = torch.cat([local_gray, context[:, 3:], rows], 1)
    products = [color * dark_channel, gray**3, gains * (gray - local_gray), gains * fine, local_gray.square()]
    return torch.cat([color, context, fine, dark_channel, rows, *products, torch.ones_like(gray)], 1)[0].flatten(1)
