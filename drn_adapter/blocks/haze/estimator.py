"""The network that estimates the haze-free image from a thumbnail of the hazy input."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drn_adapter.blocks.haze.rendering import Coefficients, apply_box_filter
from drn_adapter.blocks.haze.thumbnail import resample

THUMBNAIL_SIZE = 128
WIDTHS = (32, 48, 64, 96)
FEATURE_COUNT = 18
EMBEDDING_SIZE = 24


class Encoding(NamedTuple):
    """The N x S x S x C features of each U-Net level, and an N x `EMBEDDING_SIZE` summary of each image's haze."""

    levels: list[Tensor]
    embedding: Tensor


class HazeEstimator(nn.Module):
    """A U-Net that predicts `Coefficients` at a quarter of the thumbnail's resolution.

    The decoder is conditioned on a context: the mean embedding of other images from the same source, or zero if
    there are none. It resolves what one image leaves ambiguous, such as whether a tint is the haze's or the scene's.
    """

    def __init__(self, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURE_COUNT, widths[0])
        self.encoder = nn.ModuleList(map(_ResidualBlock, widths))
        self.decoder = nn.ModuleList(map(_ResidualBlock, widths[:-1]))
        self.down = nn.ModuleList(nn.Linear(fine, coarse) for fine, coarse in itertools.pairwise(widths))
        self.up = nn.ModuleList(nn.Linear(coarse, fine) for fine, coarse in itertools.pairwise(widths))
        self.to_embedding = nn.Linear(widths[-1], EMBEDDING_SIZE)
        self.from_context = nn.Sequential(nn.Linear(2 * EMBEDDING_SIZE, 64), nn.SiLU(), nn.Linear(64, widths[-1]))
        self.head = nn.Linear(widths[0], 9)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def encode(self, thumbnail: Tensor, valid_fraction: Tensor) -> Encoding:
        """Encode N x 3 x S x S RGB in [0, 1]. `valid_fraction` is that of its `ThumbnailSampler`."""
        features = _extract_features(thumbnail, valid_fraction).to(self.stem.weight.dtype)
        levels = [self.encoder[0](self.stem(features.permute(0, 2, 3, 1)))]
        for down, block in zip(self.down, list(self.encoder)[1:], strict=True):
            pooled = F.avg_pool2d(levels[-1].permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
            levels.append(block(down(pooled)))
        return Encoding(levels, self.to_embedding(_normalize(levels[-1].mean((1, 2)))).tanh())

    def decode(self, thumbnail: Tensor, encoding: Encoding, context: Tensor) -> Coefficients:
        """Predict the coefficients of `thumbnail`. `context` broadcasts to the shape of `encoding.embedding`."""
        *skips, hidden = encoding.levels
        condition = torch.cat([encoding.embedding, context.expand_as(encoding.embedding)], 1)
        hidden = hidden + self.from_context(condition)[:, None, None]
        for up, block, skip in reversed(list(zip(self.up, self.decoder, skips, strict=True))):
            hidden = block(skip + resample(up(hidden).permute(0, 3, 1, 2), skip.shape[1]).permute(0, 2, 3, 1))
        outputs = self.head(hidden).permute(0, 3, 1, 2).to(thumbnail.dtype)
        return _build_coefficients(outputs, F.avg_pool2d(thumbnail, 4))


class _ResidualBlock(nn.Module):
    """A ConvNeXt block on N x H x W x C features, with a squeeze-and-excitation gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.expand = nn.Linear(width, 2 * width)
        self.gate = nn.Linear(width, 2 * width)
        self.project = nn.Linear(2 * width, width)
        nn.init.zeros_(self.project.weight)

    def forward(self, features: Tensor) -> Tensor:
        hidden = _normalize(features + self.depthwise(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        gate = 2 * self.gate(hidden.mean((1, 2), keepdim=True)).sigmoid()
        residual: Tensor = self.project(F.silu(self.expand(hidden)) * gate)
        return features + residual


def _normalize(features: Tensor) -> Tensor:
    return F.rms_norm(features, features.shape[-1:], eps=1e-2)


def _extract_features(thumbnail: Tensor, valid_fraction: Tensor) -> Tensor:
    """Return brightness, color and log detail at a quarter of the resolution, each scaled to about unit range."""
    gray = thumbnail.mean(1, keepdim=True)
    pooled = F.avg_pool2d(thumbnail, 4)
    pooled_gray = pooled.mean(1, keepdim=True)
    wide_mean = resample(pooled, pooled.shape[2], radius=0.25)
    local_residual = pooled - resample(pooled, pooled.shape[2], radius=0.1)
    local_gray = local_residual.mean(1, keepdim=True)
    dark_channel = -F.max_pool2d(-thumbnail.amin(1, keepdim=True), 4)
    levels = [pooled_gray, wide_mean.mean(1, keepdim=True), dark_channel, F.max_pool2d(gray, 4)]
    details = [
        2 * F.avg_pool2d((gray - apply_box_filter(gray)).abs(), 4),
        F.avg_pool2d((gray - resample(pooled_gray, gray.shape[2])).abs(), 4),
        local_gray.abs(),
        3 * (local_residual - local_gray).abs().mean(1, keepdim=True),
    ]
    features = [
        4 * (torch.cat(levels, 1) - 0.5),
        torch.cat([20 * (pooled - pooled_gray), 20 * (pooled - wide_mean), 40 * local_gray], 1).asinh(),
        (torch.cat(details, 1) / 0.015 + 0.1).log(),
        (dark_channel.clamp_min(0) + 0.03).log() + 1.2,
    ]
    mask = F.avg_pool2d(valid_fraction, 4)
    rows = torch.linspace(-1, 1, mask.shape[2], device=mask.device, dtype=mask.dtype)[:, None].expand_as(mask)
    return torch.cat([torch.cat(features, 1) * mask, 1 - mask, rows], 1)


def _build_coefficients(outputs: Tensor, pooled: Tensor) -> Coefficients:
    """Convert the head's outputs, for which zero is the identity at all but the finest chroma.

    Gains act around the local mean, so that they leave brightness to `shift`. Color is shifted only along the chroma
    of the local mean and of the airlight, so no new hue appears and gray stays gray.
    """
    log_gain, log_chroma_gain, curvature, shift, fine, fine_chroma, local_tint, tint, attention = outputs.split(1, 1)
    gain = (3 * (log_gain / 4).tanh()).exp()
    chroma_gain = (2.5 * (log_chroma_gain / 4).tanh()).exp()
    curvature = gain * curvature
    local_mean = resample(pooled, pooled.shape[2], radius=0.2)
    local_gray = local_mean.mean(1, keepdim=True)
    airlight = (pooled.flatten(2) * attention.flatten(2).softmax(2)).sum(2)[..., None, None]
    airlight_chroma = airlight - airlight.mean(1, keepdim=True)
    gray_bias = 0.2 * shift + (1 - gain + curvature * local_gray) * local_gray
    return Coefficients(
        gain=gain - 2 * curvature * local_gray,
        curvature=curvature,
        fine_gain=2 * gain * fine.sigmoid(),
        chroma_gain=chroma_gain,
        fine_chroma_gain=chroma_gain * fine_chroma.sigmoid(),
        bias=gray_bias + local_tint * (local_mean - local_gray) + (1 - chroma_gain + tint) * airlight_chroma,
    )
