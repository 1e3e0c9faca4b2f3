"""Pretrain the trust network for a pretrained estimator: `python -m scripts.pretrain_trust --help`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.blocks.haze import trust
from drn_adapter.blocks.haze.block import HazeBlock
from drn_adapter.blocks.haze.estimator import THUMBNAIL_SIZE
from drn_adapter.data.simulation import SimulatedBatch, simulate_haze
from drn_adapter.fileio import write_atomically
from drn_adapter.ops.color import to_chroma, to_gray
from drn_adapter.ops.seeding import seed_rngs
from scripts.pretraining_data import DOMAIN_SIZE, load_sources, sample_contexts
from scripts.simulated_outputs import shift_targets, simulate_outputs

SIMULATION_BATCH_SIZE = 32
OUTPUTS_PER_PAIR = 3
DOMAINS_PER_STEP = 128
FEATURE_NOISE = 0.45  # Stands for the differences between simulated and real outputs.
# The extra weights of an error above the base output's: on one image, and on average over a source.
IMAGE_HARM_WEIGHT = 1.5
SOURCE_HARM_WEIGHT = 4.0
VALIDATION_INTERVAL = 250


class Examples(NamedTuple):
    """Simulated domains. Each tensor's leading axes are the domain and the image.

    Attributes:
        statistics: As from `trust.compare_images`.
        embeddings: The haze embeddings.
        haze_types: One-hot, in the order of `trust.HAZE_TYPES`.
        gram_matrices: 3 x 3 each. The squared error of any blend follows from them.
    """

    statistics: Tensor
    embeddings: Tensor
    haze_types: Tensor
    gram_matrices: Tensor


def pretrain_trust(
    clear_directory: Annotated[Path, typer.Argument(help="Holds images/, inverse_depth/ and sky/.")],
    estimator_path: Annotated[Path, typer.Argument(help="The weights from scripts.pretrain_estimator.")],
    output_path: Annotated[Path, typer.Argument(help="The safetensors file for the best weights.")],
    pair_count: int = 6400,
    steps: int = 2000,
) -> None:
    """Train on simulated base outputs, and keep the weights with the lowest loss on held-out photos."""
    torch.manual_seed(0)
    block = HazeBlock()
    block.estimator.load_state_dict(load_file(estimator_path))
    training_sources, validation_sources = load_sources(clear_directory, "cpu")
    training_set = build_examples(generate_pairs(block, training_sources, pair_count))
    validation_set = build_examples(generate_pairs(block, validation_sources, pair_count // 8))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(save(fit_network(training_set, validation_set, steps)))


@torch.no_grad()
def generate_pairs(block: HazeBlock, sources: Tensor, count: int) -> Iterator[tuple[SimulatedBatch, Tensor, Tensor]]:
    """Yield simulated batches at the size of the trust network's thumbnails, their estimates and their embeddings."""
    for _ in range(max(1, count // SIMULATION_BATCH_SIZE)):
        batch = simulate_haze(
            sources[torch.randint(len(sources), (SIMULATION_BATCH_SIZE,))], THUMBNAIL_SIZE, DOMAIN_SIZE
        )
        embedding = block.estimator.encode(batch.hazy, torch.ones_like(batch.transmission)).embedding
        block.haze_context = sample_contexts(embedding)
        analysis = block.analyze(batch.hazy)
        target, transmission = (F.avg_pool2d(analysis.sampler.downsample(image), 2) for image in batch[1:3])
        yield SimulatedBatch(analysis.hazy, target, transmission, batch.types), analysis.estimate, analysis.embedding


@torch.no_grad()
def build_examples(pairs: Iterable[tuple[SimulatedBatch, Tensor, Tensor]]) -> Examples:
    """Simulate `OUTPUTS_PER_PAIR` base models on each result of `generate_pairs`."""
    rows = []
    for simulated, estimate, embedding in pairs:
        haze_types = torch.cat([getattr(simulated.types, name) for name in trust.HAZE_TYPES], 1).flatten(1).float()
        for _ in range(OUTPUTS_PER_PAIR):
            batch = shift_targets(simulated)
            output = simulate_outputs(batch, estimate)
            difference = output - estimate
            terms = [to_gray(difference).expand_as(difference), to_chroma(difference), estimate - batch.target]
            vectors = torch.stack(terms, 1).flatten(2)
            statistics = trust.compare_images(batch.hazy, estimate, output)
            rows.append((statistics, embedding, haze_types, vectors @ vectors.mT / vectors.shape[2]))
    return Examples(*(torch.cat(column).unflatten(0, (-1, DOMAIN_SIZE)) for column in zip(*rows, strict=True)))


def fit_network(training_set: Examples, validation_set: Examples, steps: int) -> dict[str, Tensor]:
    """Train a `TrustNetwork`, and return the state with the lowest validation loss."""
    network = trust.TrustNetwork()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
    candidates = []
    for step in reversed(range(steps)):
        indices = torch.randint(len(training_set.statistics), (DOMAINS_PER_STEP,))
        _compute_loss(network, Examples(*(tensor[indices] for tensor in training_set))).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % VALIDATION_INTERVAL == 0:
            with torch.no_grad(), seed_rngs(0):
                loss = _compute_loss(network, validation_set).item()
            candidates.append((loss, {name: weight.clone() for name, weight in network.state_dict().items()}))
    loss, weights = min(candidates, key=lambda candidate: candidate[0])
    print(f"validation loss {loss:.2f}")
    return weights


def _compute_loss(network: trust.TrustNetwork, examples: Examples) -> Tensor:
    """Return the classifier's cross-entropy, plus each head's error and harm in dB."""

    def compute_error(weights: Tensor) -> Tensor:
        vector = F.pad(weights, (0, 1), value=1)
        squared_error = (vector[..., :, None] * examples.gram_matrices * vector[..., None, :]).sum((2, 3))
        return 10 * (squared_error + 1e-4).log10()

    def compute_excess_error(head: torch.nn.Module, features: Tensor) -> Tensor:
        weights = trust.compute_weights(head(features + FEATURE_NOISE * torch.randn_like(features)))
        weights = torch.lerp(weights.clamp(0, 1), weights, 0.3)  # Keeps a gradient.
        return compute_error(weights) - compute_error(torch.ones_like(weights))

    features = network.build_features(examples.statistics, examples.embeddings).detach()
    image_excess = compute_excess_error(network.image_head, features)
    mean_features = features.mean(1, keepdim=True)
    source_excess = torch.stack([compute_excess_error(head, mean_features).mean(1) for head in network.source_heads])
    type_logits = network.haze_classifier(examples.embeddings)
    return (
        len(trust.HAZE_TYPES) * F.binary_cross_entropy_with_logits(type_logits, examples.haze_types)
        + (image_excess + IMAGE_HARM_WEIGHT * image_excess.relu()).mean()
        + (source_excess + SOURCE_HARM_WEIGHT * source_excess.relu()).mean()
    )


if __name__ == "__main__":
    typer.run(pretrain_trust)
