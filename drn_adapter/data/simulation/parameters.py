"""Random parameters for a batch of simulated images."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_DRAW_COUNT = 160


class HazeTypes(NamedTuple):
    """N x 1 x 1 x 1 boolean masks. Each image has exactly one of the first five types, and may also be at night."""

    clear: Tensor
    plain: Tensor
    fog: Tensor
    even_smoke: Tensor
    uneven_smoke: Tensor
    night: Tensor

    @property
    def smoke(self) -> Tensor:
        return self.even_smoke | self.uneven_smoke

    @property
    def realistic(self) -> Tensor:
        return self.fog | self.smoke


class ParameterSampler:
    """Draws N x 1 x 1 x 1 parameters that are correlated within each domain, a run of `domain_size` images.

    A domain stands for one user's data set. Its correlation is itself random, so domains range from one camera in
    one fog to an unrelated collection. A Gaussian copula leaves each parameter's marginal distribution unchanged.
    `min_correlation` bounds it from below.
    """

    def __init__(self, image_count: int, domain_size: int, device: torch.device, min_correlation: float = 0.0) -> None:
        self.image_count = image_count
        self.device = device
        shape = (MAX_DRAW_COUNT, image_count // domain_size)
        correlation = 1 - (1 - min_correlation) * torch.rand(shape[1], 1, device=device) ** 3
        shared = correlation.sqrt() * torch.randn(*shape, 1, device=device)
        normals = shared + (1 - correlation).sqrt() * torch.randn(*shape, domain_size, device=device)
        normals = normals.view(MAX_DRAW_COUNT, image_count, 1, 1, 1)
        self._draws: Iterator[tuple[Tensor, Tensor]] = zip(normals, torch.special.ndtr(normals), strict=True)

    def normal(self, std: float) -> Tensor:
        return std * next(self._draws)[0]

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * next(self._draws)[1]

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def bernoulli(self, probability: Tensor | float) -> Tensor:
        return self.uniform() < probability

    def independent_uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Draw a value that is not correlated within a domain, such as a position."""
        return torch.empty(self.image_count, 1, 1, 1, device=self.device).uniform_(low, high)

    def sample_types(self) -> HazeTypes:
        draw = self.uniform()
        edges = (0, 0.09, 0.22, 0.59, 0.84, math.inf)
        clear, plain, fog, even, uneven = ((draw >= low) & (draw < high) for low, high in itertools.pairwise(edges))
        return HazeTypes(clear, plain, fog, even, uneven, self.bernoulli(0.13 + 0.15 * even) & ~plain & ~uneven)

    def sample_tint(self, blueness: Tensor | float, green_std: Tensor | float = 0.0) -> Tensor:
        """Return RGB gains with a mean of 1. `blueness`, a number or a map, is half the log of blue over red."""
        blue_axis = torch.linspace(-1, 1, 3, device=self.device).view(3, 1, 1)
        gains = (blueness * blue_axis + green_std * self.normal(1) * (1 - 1.5 * blue_axis.abs())).exp()
        return gains / gains.mean(1, keepdim=True)

    def sample_field(self, size: int, octave_count: int, persistence: Tensor | float = 0.6) -> Tensor:
        """Return N x 1 x `size` x `size` fractal noise of about unit variance, independent for each image."""
        field = torch.zeros(self.image_count, 1, 2, 2, device=self.device)
        amplitudes = [persistence**octave for octave in range(octave_count)]
        for octave, amplitude in enumerate(amplitudes):
            field = F.interpolate(field, 2**octave + 1, mode="bicubic", align_corners=True)
            field = field + amplitude * torch.randn_like(field)
        field = field / sum(amplitude**2 for amplitude in amplitudes) ** 0.5
        return F.interpolate(F.interpolate(field, 33, mode="bicubic", align_corners=True), size, mode="bilinear")
