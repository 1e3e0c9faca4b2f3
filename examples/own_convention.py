"""A model with its own normalization and several outputs: python own_convention.py IMAGES"""

import sys

import torch
from torch import nn

from drn_adapter import ModelIO, adapt

MEAN = (0.64, 0.6, 0.58)
STD = (0.14, 0.15, 0.152)


class TwoStageNet(nn.Module):
    """An example of a third-party network. It maps normalized RGB to a coarse and a final image in [-1, 1]."""

    def __init__(self):
        super().__init__()
        self.coarse = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
        self.refine = nn.Conv2d(6, 3, 3, padding=1)

    def forward(self, x):
        coarse = self.coarse(x).tanh()
        return {"coarse": coarse, "final": self.refine(torch.cat([x, coarse], 1)).tanh()}


io = ModelIO(mean=MEAN, std=STD, output_range=(-1, 1), output_key="final")
adapted = adapt(TwoStageNet(), sys.argv[1], io=io, save_to="two_stage.safetensors")

print(adapted(torch.randn(1, 3, 64, 64)).keys())  # The model's input and output format.
print(adapted.dehaze(torch.rand(3, 50, 75)).shape)  # RGB in [0, 1], of any size.
