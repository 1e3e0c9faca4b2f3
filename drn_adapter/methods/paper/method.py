"""The paper's method (Section 3): random crops, a CLAHE image as the style target, and the loss of Eq. 11."""

import itertools
import random
from collections.abc import Iterator

import torch
from kornia.enhance import equalize_clahe
from torch import Tensor

from drn_adapter.data.sample import Photo
from drn_adapter.methods.base import Batch, Method, Networks, Run
from drn_adapter.methods.paper.losses import total_loss
from drn_adapter.ops.resizing import limit_area, resize

MAX_CROPS_PER_SIDE = 3  # Larger images are downsampled to the area of a square with this many crops per side.
MAX_UPSAMPLED_CROPS_PER_SIDE = 16  # Bounds the long side when the short side is upsampled to the crop size.


class PaperMethod(Method):
    """Trains the student towards the teacher's phase spectrum and the amplitude spectrum of a CLAHE image."""

    @property
    def photo_side(self) -> int:
        return MAX_CROPS_PER_SIDE * self.recipe.crop

    def target(self, hazy: Tensor) -> Tensor:
        """Compute the image whose amplitude spectrum the student learns (Section 3.3.1).

        Args:
            hazy: An uncropped image, 1 x 3 x H x W RGB in [0, 1].

        Returns:
            The CLAHE image, with the same shape and range.
        """
        return equalize_clahe(hazy.nan_to_num().clamp(0, 1), clip_limit=2.0, grid_size=(8, 8))

    def prepare(self, photo: Photo) -> Photo:
        hazy = photo.hazy
        if hazy[0, 0].numel() > self.photo_side**2:
            hazy = limit_area(hazy, self.photo_side**2)
        scale = self.recipe.crop / min(hazy.shape[2:])
        if scale > 1:
            max_size = MAX_UPSAMPLED_CROPS_PER_SIDE * self.recipe.crop
            hazy = resize(hazy, *(min(round(size * scale), max_size) for size in hazy.shape[2:]))
        return Photo(hazy.half(), self.target(hazy).half())

    def batches(self, photos: Iterator[Photo], run: Run) -> Iterator[Batch]:
        while True:
            samples = itertools.islice(photos, self.recipe.batch_size)
            crops = [_sample_crop(sample, self.recipe.crop, run.draws) for sample in samples]
            yield Batch(*torch.stack(crops, dim=1).float())

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        return total_loss(networks, batch, self.recipe)


def _sample_crop(sample: Photo, size: int, rng: random.Random) -> Tensor:
    """Crop the hazy image and its target at one random position, as 2 x 3 x `size` x `size`."""
    assert sample.target is not None
    top, left = (rng.randint(0, length - size) for length in sample.hazy.shape[2:])
    return torch.cat([image[..., top : top + size, left : left + size] for image in (sample.hazy, sample.target)])
