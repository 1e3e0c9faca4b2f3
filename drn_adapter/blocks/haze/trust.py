"""The network that weights the base model's output against the estimate."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drn_adapter.blocks.haze.estimator import EMBEDDING_SIZE
from drn_adapter.blocks.haze.thumbnail import resample

HAZE_TYPES = ("plain", "clear", "fog", "smoke")
STATISTIC_COUNT = 19
FEATURE_COUNT = STATISTIC_COUNT + len(HAZE_TYPES)
WEIGHT_COUNT = 2
COMPARISON_SIZE = 64
MIN_SHARED_CHANGE = 0.45  # The fraction of the estimate's change at which a model's weight is at most one half.
MAX_SOURCE_EXCESS = 0.5
IMAGE_TEMPERATURE = 0.6  # Divides an image's logits: a blend is hazier than the estimate, and worse than an expert.
UNRELATED_DISTANCE = 5.0  # Between haze embeddings. Within one source it is typically 2 to 3.


class TrustNetwork(nn.Module):
    """Predicts the logits of the base model's weight in the result's gray level, and in its chroma.

    It reads a few global statistics. A network on pixels learns to recognize simulated outputs, and misjudges real
    ones.

    Attributes:
        haze_classifier: Maps a haze embedding to the logits of `HAZE_TYPES`.
        image_head: Maps one image's features to logits. It is linear, so that it extrapolates to any output.
        source_heads: Each maps the mean features of one source's images to the logits for all of them. They agree on
            simulated outputs, but not on real ones, so they are averaged.
    """

    def __init__(self, width: int = 32, head_count: int = 8) -> None:
        super().__init__()
        self.haze_classifier = nn.Linear(EMBEDDING_SIZE, len(HAZE_TYPES))
        self.image_head = nn.Linear(FEATURE_COUNT, WEIGHT_COUNT)
        self.source_heads = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURE_COUNT, width), nn.SiLU(), nn.Linear(width, WEIGHT_COUNT))
            for _ in range(head_count)
        )

    def predict_image_logits(self, features: Tensor) -> Tensor:
        """Return N x `WEIGHT_COUNT` logits. A model that makes little of the estimate's change is never trusted."""
        shared_change = 1 + features[:, STATISTIC_COUNT - 1, None] / 3  # The last of `compare_images`, unscaled.
        logits: Tensor = self.image_head(features)
        return logits.minimum(12 * (shared_change - MIN_SHARED_CHANGE))

    def predict_source_logits(self, features: Tensor) -> Tensor:
        """Return the `WEIGHT_COUNT` logits of the source of N x `FEATURE_COUNT` `features`.

        The mean of unlike images resembles none of them, so the result may not far exceed a typical image's logits.
        """
        logits = torch.stack([head(features.mean(0)) for head in self.source_heads]).mean(0)
        return logits.minimum(self.predict_image_logits(features).float().quantile(0.5, 0) + MAX_SOURCE_EXCESS)

    def build_features(self, statistics: Tensor, embedding: Tensor) -> Tensor:
        """Append the haze type to the result of `compare_images`. Return N x `FEATURE_COUNT`."""
        # The rare types, plain and clear, are centered on a lower logit.
        rare_logits, common_logits = (self.haze_classifier(embedding) / 2).chunk(2, -1)
        type_features = torch.cat([rare_logits + 2, common_logits], -1).clamp(-2, 3)
        return torch.cat([statistics.to(embedding.dtype), type_features], -1)


def compute_weights(logits: Tensor) -> Tensor:
    """Map logits to [-0.1, 1.1], so that the weights reach exactly 0 and 1 once they are clamped."""
    return 1.2 * logits.sigmoid() - 0.1


def compute_source_weight(features: Tensor) -> Tensor:
    """Return the weight, in [0, 1], of the logits of the source of N x `FEATURE_COUNT` `features` against an image's.

    Natural fog ranges from dense, where most models fail, to light, where they are right, so its weight is low.
    """
    return (1 - 1.25 * features[:, STATISTIC_COUNT + HAZE_TYPES.index("fog")].mean()).clamp(0, 1)


def pool_logits(logits: Tensor, source_logits: Tensor, source_weight: Tensor, haze_distance: Tensor) -> Tensor:
    """Move N x `WEIGHT_COUNT` `logits` to `source_logits`, unless their N x 1 `haze_distance` from it is large."""
    similarity = (UNRELATED_DISTANCE - haze_distance).clamp(0, 1)
    return torch.lerp(logits / IMAGE_TEMPERATURE, source_logits, similarity * source_weight)


def compare_images(hazy: Tensor, estimate: Tensor, output: Tensor) -> Tensor:
    """Compare three N x 3 x `COMPARISON_SIZE` x `COMPARISON_SIZE` images in [0, 1]. Return N x 19 statistics."""
    images = torch.stack([hazy, estimate, output], 1)
    gray = images.mean(2)
    chroma = images - gray[:, :, None]
    fine = gray - resample(F.avg_pool2d(gray, 4), COMPARISON_SIZE)
    # Each of these has one column for each of the three images.
    log_detail = (fine.abs().mean((2, 3)) + 1e-3).log()
    log_contrast = ((gray - resample(gray, COMPARISON_SIZE, radius=0.25)).abs().mean((2, 3)) + 2e-3).log()
    log_brightness = (gray.mean((2, 3)) + 0.02).log()
    log_saturation = (chroma.abs().mean((2, 3, 4)) + 5e-3).log()
    dark_channel = -F.max_pool2d(-images.amin(2), 8).mean((2, 3))
    detail_energy = fine.square().mean((2, 3)) + 1e-8

    gray_difference = gray[:, 2] - gray[:, 1]
    gray_difference = gray_difference - gray_difference.mean((1, 2), keepdim=True)
    chroma_difference = chroma[:, 2] - chroma[:, 1]
    correlation = (fine[:, 2] * fine[:, 0]).mean((1, 2)) / (detail_energy[:, 2] * detail_energy[:, 0]).sqrt()
    change, deviation = estimate - hazy, output - estimate
    change_energy = change.square().mean((1, 2, 3))
    statistics = [
        4 * (log_detail[:, 2] - log_detail[:, 1]),
        5 * (log_detail[:, 2] - log_detail[:, 1]) / ((log_detail[:, 1] - log_detail[:, 0]).abs() + 0.15) + 1,
        4 * (log_contrast[:, 2] - log_contrast[:, 1]),
        6 * (log_brightness[:, 2] - log_brightness[:, 1]),
        2 * (log_saturation[:, 2] - log_saturation[:, 1]),
        15 * (dark_channel[:, 2] - dark_channel[:, 1]),
        (gray_difference.square().mean((1, 2)) + 1e-4).log() + 6,
        1.5 * (chroma_difference.mean((2, 3)).abs().mean(1) + 4e-3).log() + 6,
        1.5 * (chroma_difference.abs().mean((1, 2, 3)) + 4e-3).log() + 6,
        3 * (correlation - 0.7).clamp_max(0),
        (dark_channel[:, 2] + 0.02).log() + 1.7,
        2 * (log_detail[:, 1] - log_detail[:, 0]) - 1,
        0.5 * ((gray[:, 1] - gray[:, 0]).square().mean((1, 2)) + 1e-4).log() + 2.3,
        2 * log_brightness[:, 0] + 1,
        10 * F.avg_pool2d(gray[:, :1], 8).amax((1, 2, 3)) - 7,
        6 * dark_channel[:, 0] - 2,
        (chroma[:, 0].mean((2, 3)).abs().mean(1) + 4e-3).log() + 4,
        1.5 * ((change_energy + 1e-4) / (deviation.square().mean((1, 2, 3)) + 1e-4)).log() - 1.5,
        3 * (deviation * change).mean((1, 2, 3)) / (change_energy + 1e-3),
    ]
    return torch.stack(statistics, 1).clamp(-4, 4)
