"""Blocks inside a pretrained timm backbone: python timm_backbone.py IMAGES"""

import sys

import timm
from torch import nn
from torch.nn import functional as F

from drn_adapter import ModelIO, adapt


class BackboneDehazer(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[1])
        self.head = nn.Conv2d(64, 1, 1)  # Load your trained head here.

    def forward(self, x):
        (features,) = self.backbone((x - 0.45) / 0.225)
        atmospheric_veil = 0.5 * F.interpolate(self.head(features), x.shape[2:], mode="bilinear").sigmoid()
        return (x - atmospheric_veil) / (1 - atmospheric_veil)


io = ModelIO(input_range=(0, 1), output_range=(0, 1))  # The range check may reject the output of an untrained head.
adapt(BackboneDehazer(), sys.argv[1], layers=["backbone.layer1.?", "@output"], io=io, steps=20)
