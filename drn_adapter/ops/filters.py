"""Spatial filters of N x C x H x W images."""

from torch import Tensor
from torch.nn import functional as F


def compute_dark_channel(images: Tensor, window: int = 15) -> Tensor:
    """Compute the dark channel: the minimum over all channels and a square neighborhood.

    Args:
        images: N x C x H x W.
        window: The odd size of the neighborhood, in pixels.

    Returns:
        N x 1 x H x W.
    """
    negated = -images.amin(1, keepdim=True)
    for _ in range(2):  # The minimum filter is separable: rows, then columns.
        rows = F.max_pool1d(negated[:, 0], window, stride=1, padding=window // 2)
        negated = rows.mT[:, None]
    return -negated
