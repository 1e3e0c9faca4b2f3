"""The haze-free photos that pretraining simulates haze on, and the contexts of simulated domains."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SOURCE_SIZE = 256
VALIDATION_INTERVAL = 16  # Every 16th photo is held out.
DOMAIN_SIZE = 8


def load_sources(directory: Path, device: str) -> tuple[Tensor, Tensor]:
    """Load `images/`, `inverse_depth/` and `sky/`, whose files match by name.

    Returns:
        The training and the validation sources, each N x 5 x 256 x 256 uint8 as `simulate_haze` takes them. Training
        photos with a large sky, which are scarce, appear twice.
    """

    def read_plane(subdirectory: str, name: str, mode: str) -> np.ndarray:
        with Image.open(directory / subdirectory / name) as image:
            return np.array(image.convert(mode).resize((SOURCE_SIZE, SOURCE_SIZE)))

    rows = []
    for path in sorted((directory / "images").iterdir()):
        sky = read_plane("sky", path.name, "L")
        depth = np.maximum(255 - read_plane("inverse_depth", path.name, "L"), sky)
        rows.append(torch.from_numpy(np.dstack([read_plane("images", path.name, "RGB"), depth, sky])).permute(2, 0, 1))
    sources = torch.stack(rows).contiguous().to(device)
    training = sources[torch.arange(len(sources)) % VALIDATION_INTERVAL > 0]
    has_sky = (training[:, 4] > 128).float().mean((1, 2)) > 0.12
    return torch.cat([training, training[has_sky]]), sources[::VALIDATION_INTERVAL]


def sample_contexts(embeddings: Tensor) -> Tensor:
    """Return, for each of N x C `embeddings`, the mean of the others in its domain.

    Some contexts are zero, as before adaptation. Some are another domain's, as when an adapter meets other images.
    """
    domains = embeddings.unflatten(0, (-1, DOMAIN_SIZE))
    contexts = (domains.sum(1, keepdim=True) - domains) / (DOMAIN_SIZE - 1)
    draws = torch.rand_like(domains[..., :1])
    return (torch.where(draws > 0.85, contexts.roll(1, 0), contexts) * (draws > 0.12)).flatten(0, 1)
