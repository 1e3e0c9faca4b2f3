"""Simulate the outputs of good and bad base models, for pretraining the trust network."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.data.simulation import SimulatedBatch
from drn_adapter.data.simulation.camera import add_noise
from drn_adapter.data.simulation.parameters import ParameterSampler
from drn_adapter.data.simulation.photometry import apply_blur, apply_exposure, compute_fine_detail, compute_mean
from drn_adapter.ops.color import to_chroma, to_gray
from scripts.pretraining_data import DOMAIN_SIZE

MODEL_CORRELATION = 0.9  # One model processes all images of a domain.
SMOKE_EXPERT_PROBABILITY = 0.18
FOG_EXPERT_PROBABILITY = 0.05  # Natural fog has no ground truth to train on.
PLAIN_EXPERT_PROBABILITY = 0.85
FOREIGN_PROBABILITY = 0.55  # Among the models that are not experts.
MIN_LIGHT_TRANSMISSION = 0.45
SKILL = (0.3, 0.7)  # The range of the fraction of the estimate's error that a plausible model does not share.
MAX_EXPERT_BLUR = 0.35
TARGET_REGRADING = 0.6
FOREIGN_REGRADING = 3.0
FOREIGN_HAZE = (-0.2, 0.1)
PLAIN_EXPERT_ERROR = 0.15  # Relative to the errors of any other model.
# The extreme fraction of the haze in a target, for plain haze and for any other. A negative one adds contrast, so that
# a model which only leaves haze earns no weight.
RESIDUAL_HAZE = (0.6, -0.25)


def shift_targets(batch: SimulatedBatch) -> SimulatedBatch:
    """Give each domain's targets a contrast and a grading of their own, as real ground truth has.

    Without this the estimator is about 5 dB better on simulated haze than on real haze, and would be trusted too much.
    """
    rng = ParameterSampler(len(batch.hazy), DOMAIN_SIZE, batch.hazy.device)
    fraction = torch.rand_like(batch.target[:, :1, :1, :1]) * torch.where(batch.types.plain, *RESIDUAL_HAZE)
    target = torch.lerp(batch.target, batch.hazy, fraction)
    return batch._replace(target=_regrade(target, TARGET_REGRADING * batch.types.realistic, rng))


def simulate_outputs(batch: SimulatedBatch, estimate: Tensor) -> Tensor:
    """Return one base model's output for each domain of `batch`, N x 3 x S x S in [0, 1].

    An expert was trained on the domain, and knows more of the target than `estimate` does, but is soft if the haze is
    real. A foreign model looks as plausible, but has another domain's grading. A weak model leaves haze or darkens.
    Most models are trained on light plain haze, so they are experts there most often.
    """
    rng = ParameterSampler(len(estimate), DOMAIN_SIZE, estimate.device, MODEL_CORRELATION)
    types = batch.types
    transmission = compute_mean(batch.transmission).view(-1, DOMAIN_SIZE).mean(1)
    is_light = transmission.repeat_interleave(DOMAIN_SIZE).view(-1, 1, 1, 1) > MIN_LIGHT_TRANSMISSION
    expert_probability = torch.where(types.fog, FOG_EXPERT_PROBABILITY, SMOKE_EXPERT_PROBABILITY)
    expert_probability = torch.where(types.plain & is_light, PLAIN_EXPERT_PROBABILITY, expert_probability)
    is_expert = rng.bernoulli(expert_probability * ~types.clear)
    is_plausible = is_expert | rng.bernoulli(FOREIGN_PROBABILITY)
    relative_error = torch.where(is_expert & types.plain, PLAIN_EXPERT_ERROR, 1.0)

    skill = rng.uniform(*SKILL)
    expert = torch.lerp(estimate, batch.target, torch.where(types.plain, 1.0, skill))
    expert = torch.lerp(expert, apply_blur(expert, 0.05), rng.uniform(0, MAX_EXPERT_BLUR) * ~types.plain)
    foreign = torch.lerp(estimate, batch.target, skill * ~types.fog)
    foreign = _regrade(foreign, FOREIGN_REGRADING * rng.log_uniform(0.7, 1.6), rng)
    residual_haze = torch.where(is_expert, rng.uniform(0, 0.4) * relative_error, rng.uniform(*FOREIGN_HAZE))
    plausible = torch.lerp(torch.where(is_expert, expert, foreign), batch.hazy, residual_haze)
    output = torch.where(is_plausible, plausible, _simulate_weak_output(batch, estimate, rng))
    error_scale = rng.log_uniform(0.2, 1.4) * relative_error
    output = torch.where(~is_plausible & rng.bernoulli(0.06), batch.hazy, _add_errors(output, batch, error_scale, rng))
    return torch.where(rng.bernoulli(0.05), _corrupt(output, rng), output).clamp(0, 1)


def _regrade(images: Tensor, scale: Tensor, rng: ParameterSampler) -> Tensor:
    """Change exposure, shading, contrast and tint: partly for a whole domain, and partly for each image."""
    shading = rng.normal(0.15) + 0.15 * torch.randn_like(scale) + 0.2 * rng.sample_field(images.shape[2], 5)
    images = torch.lerp(apply_blur(images, 0.1), images, (scale * rng.normal(0.12)).exp())
    return apply_exposure(images.clamp(0, 1), scale * shading) * rng.sample_tint(scale * rng.normal(0.03))


def _simulate_weak_output(batch: SimulatedBatch, estimate: Tensor, rng: ParameterSampler) -> Tensor:
    """Leave haze, remove a white veil that is not there, or invert Eq. 1 by the dark channel prior."""
    output = torch.lerp(estimate, batch.hazy, rng.uniform(-0.1, 0.9))
    dark_channel = batch.hazy.amin(1, keepdim=True)
    veil = torch.lerp(apply_blur(-F.max_pool2d(-dark_channel, 5, 1, 2), 0.04), dark_channel, rng.uniform().square())
    airlight = rng.uniform(0.75, 1.1)
    excess = rng.bernoulli(0.6) * rng.uniform(0.03, 0.35) * (1 + (2 * veil - 1) * rng.uniform())
    prior_transmission = (1 - rng.uniform(0.1, 1) * (veil + rng.bernoulli(0.35) * rng.uniform(0, 0.6))).clamp_min(0.15)
    uses_prior = rng.bernoulli(0.25)
    output = torch.where(uses_prior, (batch.hazy - airlight) / prior_transmission, (output - airlight) / (1 - excess))
    return apply_exposure((output + airlight).clamp(0, 1), rng.bernoulli(0.4) * (rng.normal(0.45) - 0.2))


def _add_errors(output: Tensor, batch: SimulatedBatch, scale: Tensor, rng: ParameterSampler) -> Tensor:
    """Add smooth errors in transmission, brightness and color, and change sharpness and saturation."""
    fields = [rng.sample_field(output.shape[2], 4) for _ in range(5)]
    output = torch.lerp(output, batch.hazy, scale * (0.1 * torch.randn_like(scale) + 0.15 * fields[0]))
    output = output - (scale * rng.uniform(-0.2, 0.5)).clamp(max=1) * compute_fine_detail(output)
    output = to_gray(output) + to_chroma(output) * (1 + scale * rng.normal(0.25))
    output = output + scale * (1.3 - batch.transmission) * (0.03 * fields[1] + 0.008 * torch.cat(fields[2:], 1))
    log_gain = 0.8 * scale * (rng.normal(0.1) + 0.15 * torch.randn_like(scale))
    return apply_exposure(output.clamp(0, 1), log_gain) * rng.sample_tint(scale * rng.normal(0.03))


def _corrupt(output: Tensor, rng: ParameterSampler) -> Tensor:
    """Return the flat, tinted, blotchy or noisy output of an untrained or misconfigured model."""
    output = torch.lerp(output, compute_mean(output), rng.uniform().square()) * rng.sample_tint(rng.normal(0.2), 0.1)
    output = output + rng.normal(0.1) + rng.uniform(0, 0.15) * rng.sample_field(output.shape[2], 6)
    return add_noise(output, 0.05 * rng.uniform().square())
