"""The training sample that sources yield and methods consume."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Photo(NamedTuple):
    """One hazy image and its optional target, each 1 x 3 x H x W RGB in [0, 1]."""

    hazy: Tensor
    target: Tensor | None = None

    def to(self, device: torch.device) -> Self:
        return self._replace(hazy=self.hazy.to(device), target=None if self.target is None else self.target.to(device))
