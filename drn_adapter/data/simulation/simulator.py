"""Compose a scene, an atmosphere and a camera into a hazy image, and define the target for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from drn_adapter.data.simulation.atmosphere import (
    add_lamps,
    sample_airlight,
    sample_clouds,
    sample_illuminant,
    sample_optical_depth,
)
from drn_adapter.data.simulation.camera import add_noise, compress_jpeg
from drn_adapter.data.simulation.parameters import HazeTypes, ParameterSampler
from drn_adapter.data.simulation.photometry import apply_blur, apply_exposure, compute_fine_detail, compute_mean
from drn_adapter.data.simulation.scene import Scene, add_foreground, augment_scene, crop_scene
from drn_adapter.ops.color import to_chroma, to_gray

MAX_FOG_GAIN = 12.0
FULL_GAIN_DETAIL = 0.009  # The fine detail at which a distant region gets `MAX_FOG_GAIN`.
MIN_FOG_GAIN = 1.4
LOCAL_CONTRAST_BOOST = 1.8
SHARPENING = 0.6
SATURATION_BOOST = 0.25


class SimulatedBatch(NamedTuple):
    """N x 3 x S x S `hazy` and `target` RGB in [0, 1], the N x 1 x S x S transmission, and each image's type."""

    hazy: Tensor
    target: Tensor
    transmission: Tensor
    types: HazeTypes


@torch.no_grad()
def simulate_haze(sources: Tensor, size: int, domain_size: int = 1) -> SimulatedBatch:
    """Simulate natural fog, even or uneven smoke, dust, night glow, plain synthetic haze or no haze on each source.

    It draws from torch's global generator, and runs on the device of `sources`.

    Args:
        sources: N x 5 x H x W uint8: a haze-free RGB photo, its relative depth (255 is farthest) and its sky mask.
        size: The side S of the results, a multiple of 8.
        domain_size: The number of consecutive images whose haze and camera are correlated. It must divide N.

    Returns:
        The 8-bit hazy images and their targets.
    """
    rng = ParameterSampler(len(sources), domain_size, sources.device)
    types = rng.sample_types()
    original = crop_scene(sources, size, types, rng)
    # Fog needs unaltered photos too, or vivid colors would identify an image as haze-free.
    is_original = ~types.smoke & ~types.night & rng.bernoulli(torch.where(types.fog, 0.3, 0.7))
    planes = zip(original, augment_scene(original, types, rng), strict=True)
    scene = Scene(*(torch.where(is_original, *pair) for pair in planes))
    scene, foreground_mask = add_foreground(scene, types, rng)

    optical_depth = sample_optical_depth(scene, types, rng) * (1 - foreground_mask)
    transmission = (-optical_depth).exp()
    airlight = sample_airlight(scene, types, rng)
    hazy, target, visibility = _apply_scattering(scene, optical_depth, airlight, types, rng)
    hazy, target = add_lamps(hazy, target, types, rng)
    hazy, target = _expose(hazy, target, compute_mean(airlight), types, rng)
    illuminant = sample_illuminant(size, types, rng) * sample_clouds(scene.sky_mask, types, rng)
    hazy = (hazy * illuminant).clamp(0, 1)
    target = (target * illuminant).clamp(0, 1)
    target = _tone_map_target(target, hazy, transmission, visibility * (1 - scene.sky_mask), types)

    hazy = add_noise(hazy, 0.015 * rng.uniform() ** 4 * types.realistic)
    compressed = compress_jpeg(hazy, 0.03 * rng.uniform(0.1, 1).square())
    hazy = torch.where(rng.bernoulli(0.5) & types.realistic, compressed, hazy).clamp(0, 1).mul(255).round() / 255
    is_transposed = rng.independent_uniform() < torch.where(types.fog, 0.04, 0.2)
    hazy, target, transmission = (torch.where(is_transposed, image.mT, image) for image in (hazy, target, transmission))
    return SimulatedBatch(hazy.contiguous(), target.contiguous(), transmission, types)


def _apply_scattering(
    scene: Scene, optical_depth: Tensor, airlight: Tensor, types: HazeTypes, rng: ParameterSampler
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply Eq. 1, often in linear light. The target of fog keeps the haze that only an excessive gain would remove.

    Returns:
        The hazy image, the target, and an N x 1 x S x S visibility that is 0 where the gain is most limited.
    """
    fog_overcast = torch.where(rng.bernoulli(0.85), 1.0, rng.uniform(0.3, 1))
    overcast = (types.fog * fog_overcast + types.smoke * rng.bernoulli(0.6)) * scene.sky_mask
    radiance = torch.lerp(scene.radiance, (airlight * rng.uniform(0.98, 1.1)).clamp(max=0.99), overcast).clamp(1e-4, 1)
    gamma = torch.where(rng.bernoulli(0.6) & ~types.plain, rng.uniform(1.6, 2.2), 1.0)
    linear_airlight = airlight**gamma

    def compose(radiance: Tensor, transmission: Tensor) -> Tensor:
        return torch.lerp(linear_airlight, radiance**gamma, transmission) ** (1 / gamma)

    transmission = (-optical_depth).exp()
    blur = (1 - transmission) * rng.uniform(0, 0.6) * (rng.bernoulli(0.4) & types.realistic)
    scattering = rng.sample_tint(rng.uniform(0, 0.28) * (types.smoke + 0.3 * types.fog))
    hazy = compose(radiance - blur * compute_fine_detail(radiance), (-optical_depth * scattering).exp())

    # Where the upper part of an image shows almost no detail, a high gain would amplify only grain and JPEG blocks.
    detail = apply_blur(compute_fine_detail(to_gray(hazy)).abs().clamp(max=1.3 * FULL_GAIN_DETAIL), 0.04)
    upper_mask = torch.linspace(3.3, -2.3, hazy.shape[2], device=rng.device).clamp(0, 1)[:, None]
    visibility = 1 - upper_mask * (1 - (detail / FULL_GAIN_DETAIL).square()).relu()
    max_gain = MIN_FOG_GAIN + (MAX_FOG_GAIN - MIN_FOG_GAIN) * visibility
    remaining_transmission = (transmission * max_gain).tanh() / max_gain.tanh()
    return hazy, compose(radiance, torch.where(types.fog, remaining_transmission, 1.0)), visibility


def _expose(
    hazy: Tensor, target: Tensor, airlight: Tensor, types: HazeTypes, rng: ParameterSampler
) -> tuple[Tensor, Tensor]:
    """Apply the camera's exposure, and its contrast stretch, which in fog leaves the airlight fixed."""
    underexposure = types.fog * rng.bernoulli(0.2) * rng.uniform(0, 0.6)
    exposure = (types.realistic * rng.normal(0.06) - underexposure).exp()
    hazy = hazy * exposure
    black_level = hazy.amin((1, 2, 3), keepdim=True) * rng.uniform(0, 0.7) * (rng.bernoulli(0.25) & types.realistic)
    pivot = torch.where(types.fog, airlight * exposure, 1.0).maximum(1.5 * black_level)
    return (hazy - black_level) / (1 - black_level / pivot), target * torch.where(types.fog, exposure, 1.0)


def _tone_map_target(target: Tensor, hazy: Tensor, transmission: Tensor, mask: Tensor, types: HazeTypes) -> Tensor:
    """Tie the target's brightness to the input's, since haze leaves it ambiguous. In fog, enhance it within `mask`."""
    density = 1 - compute_mean(transmission)
    darkening = torch.where(types.fog, 0.31, 0.345 - 0.1 * types.uneven_smoke) + 0.14 * types.night
    expected_mean = compute_mean(hazy) * (1 - darkening * ((1.7 + 0.6 * types.night) * density).clamp(max=1))
    log_gain = (expected_mean.logit(0.02) - compute_mean(target).logit(0.02)).clamp(-0.5, 1.2)
    target = apply_exposure(target, 0.7 * types.realistic * torch.where(types.fog, log_gain.relu(), log_gain))

    gray = to_gray(target)
    local_mean, mean_square = apply_blur(torch.cat([gray, gray.square()], 1), 0.035).split(1, 1)
    edge_attenuation = 0.015 / ((mean_square - local_mean.square()).relu() + 0.015)
    boost = LOCAL_CONTRAST_BOOST * edge_attenuation * (gray - local_mean) + SHARPENING * compute_fine_detail(gray)
    chroma = to_chroma(target)
    boost = boost + SATURATION_BOOST * (chroma - chroma.mean((2, 3), keepdim=True))
    amount = types.fog * (2.5 * density).clamp(max=1) * mask * (4 * gray * (1 - gray)).relu().sqrt()
    return torch.addcmul(target, amount, boost).clamp(0, 1)
