"""Models, frames and measures for the tests of streams."""

import torch
from helpers import make_hazy_batch


class GlobalContrastStretch(torch.nn.Module):
    """Depends on global image statistics, as many dehazers do."""

    def forward(self, x):
        return 1.6 * (x - x.mean((1, 2, 3), keepdim=True)) + 0.45


class ScaleDependentGain(torch.nn.Module):
    """Darkens a larger image more."""

    def forward(self, x):
        return x * (1 - x.shape[3] / 1500)


def add_pillarbox(frames):
    """Return N x 3 x H x W `frames` between two black bars of width W."""
    return torch.nn.functional.pad(frames, [frames.shape[3]] * 2)


def record_input_widths(adapted):
    widths = []
    adapted.base.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[3]))
    return widths


def compute_psnr(actual, expected):
    return -10 * torch.log10((actual - expected).square().mean())


def compute_local_contrast(images):
    return images.mean(1).unfold(1, 8, 8).unfold(2, 8, 8).std((3, 4)).mean().item()


def make_pan():
    """Return 36 frames whose window moves right by 2 pixels each."""
    panorama = make_hazy_batch(1, 96, 300)[0]
    return torch.stack([panorama[..., left : left + 128] for left in range(0, 72, 2)])
