"""The built-in dehazer: a small base model, trained on near-uniform synthetic haze."""

from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from drn_adapter.ops.seeding import seed_rngs

WEIGHTS_PATH = Path(__file__).with_name("dehazer.safetensors")


class SmallDehazer(nn.Module):
    """Predicts a per-pixel gain and atmospheric veil from the first two stages of a ResNet.

    The input is N x 3 x H x W RGB in [0, 1]. The output has the same shape and is not clamped. Attribute names are
    stored in adapter files as layer names.

    Args:
        width: The channel count of the first stage.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            "resnet10t", features_only=True, out_indices=(1, 2), channels=(width, 2 * width, 8, 8)
        )
        self.context = nn.Sequential(nn.Conv2d(4 * width, 2 * width, 1), nn.ReLU())
        self.narrow = nn.Sequential(nn.Conv2d(2 * width, width, 3, padding=1), nn.ReLU())
        self.head = nn.Sequential(nn.Conv2d(2 * width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2, 1))

    def forward(self, hazy: Tensor) -> Tensor:
        fine, coarse = self.encoder(hazy * 2 - 1)
        global_features = coarse.mean((2, 3), keepdim=True).expand_as(coarse)
        coarse = self.narrow(self.context(torch.cat([coarse, global_features], 1)))
        maps = self.head(torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1))
        gain, veil = F.interpolate(maps, hazy.shape[2:], mode="bilinear").chunk(2, 1)
        dehazed: Tensor = hazy * (1 + gain) - veil
        return dehazed


def built_in_dehazer() -> SmallDehazer:
    """Load the built-in dehazer.

    Returns:
        A `SmallDehazer` with its pretrained weights, on the CPU and in eval mode.
    """
    with seed_rngs(0):
        model = SmallDehazer()
    model.load_state_dict(load_file(WEIGHTS_PATH))
    return model.eval()
