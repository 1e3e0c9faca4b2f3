"""The output block: a pretrained estimate of the haze-free image, blended with the base model's output."""

from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from drn_adapter.block_config import BlockConfig
from drn_adapter.blocks.base import Block, disable_autocast
from drn_adapter.blocks.haze import estimator, trust
from drn_adapter.blocks.haze.rendering import Coefficients, compute_bounds, render_estimate, split_bands
from drn_adapter.blocks.haze.thumbnail import ThumbnailSampler, resample

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


class Analysis(NamedTuple):
    """What the estimator finds in a batch. The two thumbnails are N x 3 x 64 x 64."""

    sampler: ThumbnailSampler
    embedding: Tensor
    maps: Coefficients
    hazy: Tensor
    estimate: Tensor

    def compare(self, output: Tensor) -> Tensor:
        """Return the trust statistics of the base model's N x 3 x H x W `output`, without a gradient."""
        thumbnail = F.avg_pool2d(self.sampler.downsample(output.detach()), 2).clamp(0, 1)
        return trust.compare_images(self.hazy, self.estimate.detach(), thumbnail)


class HazeBlock(Block):
    """Dehazes the input with a pretrained network, and mixes in the base model's output as far as it is trusted.

    Both networks run on a thumbnail, and the full-resolution result is a smoothly varying function of the two images.
    The block is the exact identity until `fit_context` or training makes `weight` nonzero.

    Attributes:
        weight: The factor on the whole residual.
        bias: Offsets of the trust network's logits.
        detail_weights: The relative changes of the finest band's gray and chroma, for the input and then for the base
            model's output. They are zero for noise-free images, and negative for noisy ones.
        haze_context: The mean haze embedding of the user's images.
        source_logits: The trust logits of the user's images as a whole.
        source_weight: The weight of `source_logits` against the logits of one image with similar haze.
    """

    is_output_block = True
    haze_context: Tensor
    source_logits: Tensor
    source_weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.estimator = estimator.HazeEstimator()
        self.trust = trust.TrustNetwork()
        self.weight = nn.Parameter(torch.zeros(1))
        self.bias = nn.Parameter(torch.zeros(trust.WEIGHT_COUNT))
        self.detail_weights = nn.Parameter(torch.zeros(2, 2))
        self.register_buffer("haze_context", torch.zeros(1, estimator.EMBEDDING_SIZE))
        self.register_buffer("source_logits", torch.zeros(trust.WEIGHT_COUNT))
        self.register_buffer("source_weight", torch.zeros(1))

    @classmethod
    def from_config(cls, config: BlockConfig) -> Self:
        # An adapter file is loaded on the meta device, and holds all weights itself.
        return cls() if torch.get_default_device().type == "meta" else cls.load_pretrained()

    @classmethod
    def load_pretrained(cls) -> Self:
        """Build a float32 block on the CPU, with the weights that ship in the package. It draws no random number."""
        with torch.device("meta"):
            block = cls()
        state = {name: torch.zeros(tensor.shape, dtype=torch.float32) for name, tensor in block.state_dict().items()}
        for network in ("estimator", "trust"):
            weights = load_file(WEIGHTS_DIRECTORY / f"{network}.safetensors")
            state |= {f"{network}.{name}": weight.clone() for name, weight in weights.items()}
        block.load_state_dict(state, assign=True)
        return block

    @torch.no_grad()
    def fit_context(self, outputs: Tensor, hazy: Tensor) -> None:
        """Condition both networks on the N x 3 x H x W images of one source and the base model's outputs for them."""
        self.haze_context.copy_(self._encode(hazy)[2].embedding.mean(0))
        analysis = self.analyze(hazy)
        features = self.trust.build_features(analysis.compare(outputs), analysis.embedding)
        self.source_logits.copy_(self.trust.predict_source_logits(features))
        self.source_weight.copy_(trust.compute_source_weight(features))
        self.weight.fill_(1)

    @torch.no_grad()
    def limit_trust(self) -> None:
        """Lower the typical trust to at most one half, since the estimator gets no gradient under full trust."""
        self.bias.copy_(-self.source_logits.relu())

    def analyze(self, hazy: Tensor) -> Analysis:
        """Run the estimator on the thumbnail of N x 3 x H x W `hazy`."""
        sampler, thumbnail, encoding = self._encode(hazy)
        maps = self.estimator.decode(thumbnail, encoding, self.haze_context)
        small = F.avg_pool2d(thumbnail, 2)
        small_maps = Coefficients(*(resample(plane, trust.COMPARISON_SIZE) for plane in maps))
        estimate = render_estimate(small, torch.zeros_like(small), small_maps).clamp(*compute_bounds(small))
        return Analysis(sampler, encoding.embedding, maps, small, estimate)

    def forward(self, x: Tensor, hazy: Tensor, denoise: bool = True) -> Tensor:
        """Blend the base model's output `x` with the estimate for `hazy`. Both are N x 3 x H x W RGB in [0, 1].

        `denoise=False` ignores `detail_weights`, for images that were downsampled and so have little noise.
        """
        with disable_autocast(x.device):
            analysis = self.analyze(hazy)
            return self.render(x, hazy, analysis, self.predict_trust(analysis, x), denoise)

    def predict_trust(self, analysis: Analysis, output: Tensor) -> Tensor:
        """Return the N x 2 weights, in [0, 1], of the gray level and the chroma of the base model's `output`."""
        embedding = analysis.embedding.detach()
        features = self.trust.build_features(analysis.compare(output.clamp(0, 1)), embedding)
        logits = self.trust.predict_image_logits(features)
        distance = torch.linalg.vector_norm(embedding - self.haze_context, dim=1, keepdim=True)
        logits = trust.pool_logits(logits, self.source_logits, self.source_weight, distance) + self.bias
        weights = trust.compute_weights(logits.to(output.dtype))
        return weights + (weights.clamp(0, 1) - weights).detach()  # A straight-through clamp.

    def render(self, x: Tensor, hazy: Tensor, analysis: Analysis, weights: Tensor, denoise: bool) -> Tensor:
        """Compute `forward` from the results of `analyze` and `predict_trust`, which a stream filters over time."""
        gray_weight, chroma_weight = weights[..., None, None].split(1, 1)
        maps = self._scale_coefficients(analysis.maps, 1 - gray_weight, 1 - chroma_weight)
        output = x.clamp(0, 1)
        if denoise:  # The input's weights act on the maps, which are far smaller than the image.
            gray_scale, chroma_scale = 1 + self.detail_weights[0].to(x.dtype)
            maps = maps._replace(
                fine_gain=gray_scale * maps.fine_gain, fine_chroma_gain=chroma_scale * maps.fine_chroma_gain
            )
            output = self.denoise(output, "output").clamp(0, 1)
        output_gray = output.mean(1, keepdim=True)
        result = render_estimate(*split_bands(hazy), analysis.sampler.upsample(maps))
        result = result.addcmul_(chroma_weight, output).addcmul_(gray_weight - chroma_weight, output_gray)

        # The bounds yield to the base model's output as far as it is trusted.
        lower, upper = compute_bounds(hazy)
        lower = torch.lerp(lower, lower.minimum(output), gray_weight)
        upper = torch.lerp(upper, upper.maximum(output), gray_weight)
        return torch.lerp(x, result.clamp(lower, upper), self.strength * self.weight.to(x.dtype))

    def denoise(self, images: Tensor, source: Literal["input", "output"]) -> Tensor:
        """Apply `detail_weights` to N x 3 x H x W `images`, which are hazy inputs or the base model's outputs."""
        fine = split_bands(images)[1]
        gray_change, chroma_change = self.detail_weights[int(source == "output")].to(fine.dtype)
        return images.addcmul(chroma_change, fine).addcmul_(gray_change - chroma_change, fine.mean(1, keepdim=True))

    def _encode(self, hazy: Tensor) -> tuple[ThumbnailSampler, Tensor, estimator.Encoding]:
        sampler = ThumbnailSampler.from_images(hazy, estimator.THUMBNAIL_SIZE)
        thumbnail = sampler.downsample(hazy).clamp(0, 1)
        return sampler, thumbnail, self.estimator.encode(thumbnail, sampler.valid_fraction)

    @staticmethod
    def _scale_coefficients(maps: Coefficients, gray_scale: Tensor, chroma_scale: Tensor) -> Coefficients:
        gray_bias = maps.bias.mean(1, keepdim=True)
        return Coefficients(
            gain=gray_scale * maps.gain,
            curvature=gray_scale * maps.curvature,
            fine_gain=gray_scale * maps.fine_gain,
            chroma_gain=chroma_scale * maps.chroma_gain,
            fine_chroma_gain=chroma_scale * maps.fine_chroma_gain,
            bias=gray_scale * gray_bias + chroma_scale * (maps.bias - gray_bias),
        )
