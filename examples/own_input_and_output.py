"""A model that takes four channels and returns a residual, as GCANet does: python own_input_and_output.py IMAGES"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

from drn_adapter import adapt, export_onnx, load_adapter


class EdgeNet(nn.Module):
    """An example of a third-party network. It takes 0-255 RGB and an edge map, minus 128, and returns a residual."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(4, 16, 4, stride=2, padding=1), nn.ReLU())
        self.up = nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1)

    def forward(self, x):
        return self.up(self.down(x))


class RGBEdgeNet(EdgeNet):
    """RGB in [0, 1], in and out. As a subclass, it loads the network's own checkpoint."""

    def forward(self, rgb):
        pixels = 255 * rgb
        residual = super().forward(torch.cat([pixels, compute_edge_map(pixels)], dim=1) - 128)
        return rgb + residual / 255


def compute_edge_map(pixels):
    """Compute each pixel's mean absolute difference from its four neighbors.

    It uses only tensor operations, with no numpy, no loop over the batch and no branch on a size, so that it exports.
    """
    dx = (pixels[..., 1:] - pixels[..., :-1]).abs()
    dy = (pixels[..., 1:, :] - pixels[..., :-1, :]).abs()
    total = F.pad(dx, (1, 0)) + F.pad(dx, (0, 1)) + F.pad(dy, (0, 0, 1, 0)) + F.pad(dy, (0, 0, 0, 1))
    return total.mean(dim=1, keepdim=True) / 4


model = RGBEdgeNet()
model.load_state_dict(EdgeNet().state_dict())  # Replace with the network's checkpoint.

adapt(model, sys.argv[1], save_to="edge_net.safetensors")
adapted = load_adapter(model, "edge_net.safetensors")
print(f"The ONNX file is within {export_onnx(adapted, 'edge_net.onnx'):.1e} of PyTorch.")
