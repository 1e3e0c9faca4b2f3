"""Small cached copies of the user's images, and random crops of them."""

from __future__ import annotations

import random
from typing import NamedTuple

import torch
from torch import Tensor


class Views(NamedTuple):
    """Hazy images, their targets and the base model's outputs for them, each N x 3 x S x S."""

    hazy: Tensor
    target: Tensor
    output: Tensor

    def sample_crops(self, count: int, size: int, rng: random.Random) -> Views:
        """Sample `count` aligned crops of `size` x `size`, and mirror half of them."""
        crops = []
        for index in rng.choices(range(len(self.hazy)), k=count):
            top, left = (rng.randint(0, length - size) for length in self.hazy.shape[2:])
            crop = torch.stack([images[index, :, top : top + size, left : left + size] for images in self])
            crops.append(crop.flip(3) if rng.random() < 0.5 else crop)
        return Views(*torch.stack(crops, 1))
