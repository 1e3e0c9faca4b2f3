"""The optical depth and the airlight of each type of haze, and the lights in it."""

import torch
from torch import Tensor

from drn_adapter.data.simulation.parameters import HazeTypes, ParameterSampler
from drn_adapter.data.simulation.photometry import apply_blur, compute_mean
from drn_adapter.data.simulation.scene import Scene
from drn_adapter.ops.color import to_gray

MAX_LAMP_COUNT = 4


def sample_optical_depth(scene: Scene, types: HazeTypes, rng: ParameterSampler) -> Tensor:
    """Return -log(transmission), N x 1 x S x S. Fog and plain haze follow depth, and smoke mostly a noise field."""
    distance = scene.depth.clamp(1e-3, 1) ** rng.uniform(0.8, 3.5)
    field = rng.sample_field(distance.shape[2], 6, rng.uniform(0.45, 0.8))

    fog = torch.where(rng.bernoulli(0.4), (0.15 / (1.1 - 0.95 * scene.depth)).square(), distance)
    fog = 1.5 * rng.uniform().square() + fog * rng.log_uniform(0.7, 5)
    layer_depth = torch.where(rng.bernoulli(0.3), 0.5 + 0.3 * field, scene.depth)
    background_mask = ((layer_depth - rng.uniform(0.1, 0.5)) / rng.uniform(0.05, 0.3)).clamp(0, 1)
    fog = torch.where(rng.bernoulli(0.3), (fog + 0.4) * background_mask, fog)  # A haze-free foreground.
    fog = torch.where(rng.bernoulli(0.12), fog.clamp(max=1) * rng.uniform(0.3, 0.9), fog)  # A light, shallow layer.
    fog = fog * (field * rng.uniform(0, 0.2)).exp() + scene.sky_mask * rng.uniform(0, 4)

    smoke = (rng.uniform(0.3, 1.5) + rng.bernoulli(0.15) * rng.uniform(0, 1.5)) * (1 - 0.4 * types.night)
    smoke = smoke * (1 + (distance - 0.5) * rng.uniform(0, 1.2))
    smoke = smoke * (field * torch.where(types.uneven_smoke, rng.uniform(0.5, 1.4), rng.uniform(0, 0.5))).exp()

    plain = rng.uniform(0.25, 1.8) * (0.85 * torch.lerp(distance, scene.depth, rng.independent_uniform()) + 0.15)
    thinning = torch.where(rng.bernoulli(0.12), rng.uniform(0.15, 0.6), 1.0)
    return (types.fog * fog + types.smoke * smoke) * thinning + types.plain * plain


def sample_airlight(scene: Scene, types: HazeTypes, rng: ParameterSampler) -> Tensor:
    """Return the airlight, N x 3 x S x S: tinted, uneven and partly a glow of the scene, or white if plain."""
    size = scene.radiance.shape[2]
    ground_mask = 1.001 - scene.sky_mask
    ground = compute_mean(to_gray(scene.radiance) * ground_mask) / compute_mean(ground_mask)
    fog_level = ground * rng.uniform(1, 1.5) + rng.uniform(0.05, 0.5)
    smoke_level = ground * rng.uniform(1.1, 1.6) + rng.uniform(0.02, 0.3) + 0.08 * types.uneven_smoke
    night_level = ground * rng.uniform(0.9, 1.8) + rng.uniform(0, 0.2)
    level = torch.where(types.night, night_level, torch.where(types.fog, fog_level, smoke_level)).clamp(0.05, 0.97)

    smoke_blueness = rng.bernoulli(0.75) * rng.uniform(0.02, 0.24) * (1 - 0.5 * types.night)
    dust_warmth = rng.bernoulli(0.06) * rng.uniform(0.05, 0.3)
    fog_blueness = 0.01 + rng.bernoulli(0.15) * rng.uniform(0, 0.2)  # Aerial perspective under a blue sky.
    blueness = rng.normal(0.03) + torch.where(types.fog, fog_blueness, smoke_blueness) - dust_warmth
    blueness = blueness * (1 + rng.sample_field(size, 4) * rng.uniform(0, 0.4) * types.smoke)
    heights = torch.linspace(1, -1, size, device=rng.device)[:, None]
    shading = rng.sample_field(size, 3) * rng.uniform(0, 0.1) + heights * rng.uniform(-0.03, 0.2) * types.fog
    airlight = level * rng.sample_tint(blueness, 0.012) * shading.exp()

    emission = scene.radiance + (scene.radiance - 0.8).relu() * types.night * rng.uniform(0, 30)
    glow = apply_blur(emission, 0.045) + apply_blur(emission, 0.15)
    glow = glow * (compute_mean(airlight) / (compute_mean(glow) + 0.04))
    glow_weight = torch.where(types.night, rng.uniform(0.2, 0.9), rng.uniform(0, 0.35) * (1 - 0.7 * types.fog))
    return torch.where(types.plain, rng.uniform(0.75, 1), torch.lerp(airlight, glow, glow_weight).clamp(0.01, 1))


def add_lamps(hazy: Tensor, target: Tensor, types: HazeTypes, rng: ParameterSampler) -> tuple[Tensor, Tensor]:
    """Add point lights to most night scenes and some fog scenes. The target keeps their cores, and a weaker halo."""
    positions = torch.linspace(0, 1, hazy.shape[2], device=rng.device)
    y, x, radius, presence = torch.rand(4, len(hazy), MAX_LAMP_COUNT, 1, 1, device=rng.device)
    squared_distance = (positions[:, None] - 0.1 - 0.7 * y).square() + (positions - x).square()
    squared_distance = squared_distance / (0.005 + 0.025 * radius.square()).square()
    is_present = presence < 0.6
    core = 4 * (is_present * (1 - squared_distance / 4).relu() ** 3).sum(1, keepdim=True)
    halo = (is_present / (1 + squared_distance / rng.log_uniform(4, 80))).sum(1, keepdim=True)
    halo_strength = rng.uniform(0.1, 0.6) * types.realistic
    color = rng.sample_tint(-2 * rng.uniform(-0.1, 0.6).square(), 0.05)
    color = color * rng.bernoulli(torch.where(types.night, 0.7, 0.12 * types.fog))
    hazy_light = core + halo_strength * halo
    target_light = core + 0.4 * halo_strength * halo.clamp(max=1) ** 1.5
    return 1 - (1 - hazy) * (-hazy_light * color).exp(), 1 - (1 - target) * (-target_light * color).exp()


def sample_clouds(sky_mask: Tensor, types: HazeTypes, rng: ParameterSampler) -> Tensor:
    """Return N x 1 x S x S gains for the sky. The target keeps them, so that clouds are not taken for scenery."""
    size = sky_mask.shape[2]
    field = rng.sample_field(size, 6, rng.uniform(0.6, 0.9)).tanh()
    field = torch.cat([field, field.flip(2)], 2)[:, :, ::2]  # Perspective flattens clouds.
    amplitude = torch.where(types.fog, rng.bernoulli(0.25) * 0.09, rng.bernoulli(0.6) * 0.28) * rng.uniform(0.1, 1)
    return 1 + amplitude * (field - 0.5) * sky_mask


def sample_illuminant(size: int, types: HazeTypes, rng: ParameterSampler) -> Tensor:
    """Return N x 3 x S x S gains that the target keeps: white balance, sodium or dusk light, and vignetting."""
    cast = rng.uniform(-1.1, 0.9)
    has_cast = rng.bernoulli(torch.where(types.night, 0.45, 0.1 * types.fog))
    white_balance = (rng.normal(0.015) - rng.bernoulli(0.15) * rng.uniform(0, 0.15)) * types.realistic
    color = rng.sample_tint(white_balance + has_cast * cast, 0.008 + 0.1 * has_cast)
    cast_strength = has_cast * cast.abs()
    green_mask = 1 - torch.linspace(-1, 1, 3, device=rng.device).abs().view(3, 1, 1)
    color = color * (cast_strength * rng.uniform(0, 0.5) * green_mask).exp()
    color = (color - cast_strength * rng.uniform(0, 0.3)).clamp_min(0.01)
    squares = torch.linspace(-1, 1, size, device=rng.device).square()
    vignetting = (squares + squares[:, None]) * rng.uniform(0, 0.1) * (rng.bernoulli(0.3) & types.realistic)
    return color / color.amax(1, keepdim=True) ** 0.7 * (1 - vignetting)
