"""Color conversions of N x 3 x H x W images."""

from torch import Tensor


def to_gray(images: Tensor) -> Tensor:
    """Return the unweighted channel mean, N x 1 x H x W."""
    return images.mean(1, keepdim=True)


def to_chroma(images: Tensor) -> Tensor:
    """Return each channel minus the channel mean, N x 3 x H x W."""
    return images - to_gray(images)
