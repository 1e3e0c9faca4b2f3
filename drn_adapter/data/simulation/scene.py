"""Vary haze-free photos, so that a small collection covers the scenes in which haze is photographed."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from drn_adapter.data.simulation.parameters import HazeTypes, ParameterSampler
from drn_adapter.data.simulation.photometry import apply_blur, apply_exposure, compute_mean
from drn_adapter.ops.color import to_chroma, to_gray


class Scene(NamedTuple):
    """N x 3 x S x S radiance, N x 1 x S x S relative depth (1 is farthest) and a sky mask, all in [0, 1]."""

    radiance: Tensor
    depth: Tensor
    sky_mask: Tensor


def crop_scene(sources: Tensor, size: int, types: HazeTypes, rng: ParameterSampler) -> Scene:
    """Take random crops. Half of those without smoke extend above the source's top edge, and get a sky there."""
    width = rng.uniform(0.5, 1)
    height = (width * rng.uniform(0.75, 1.33)).clamp(max=1)
    looks_up = ~types.smoke & rng.bernoulli(0.5)
    center_x = (1 - width) * rng.independent_uniform(-1, 1)
    center_y = (1 - height) * rng.independent_uniform(-1, 1)
    center_y = torch.where(looks_up, height * rng.independent_uniform(0.1, 1) - 1, center_y)
    zero = torch.zeros_like(width)
    matrix = torch.cat([width * rng.independent_uniform(-1, 1).sign(), zero, center_x, zero, height, center_y], 1)
    grid = F.affine_grid(matrix.view(-1, 2, 3), [len(sources), 1, size, size], align_corners=False)
    planes = F.grid_sample(sources / 255, grid, padding_mode="reflection", align_corners=False)
    radiance, depth, sky_mask = planes.split([3, 1, 1], 1)
    skyline = 0.12 * rng.sample_field(size, 5).abs() - 0.85
    skyline_width = rng.uniform(0.03, 0.35) * torch.where(types.fog, 1, 0.2)
    added_sky = looks_up * ((skyline - grid[:, None, ..., 1]) / skyline_width + 0.5).clamp(0, 1)
    sky_color = (rng.uniform(0.65, 1) * rng.sample_tint(0.3 * rng.uniform() ** 3)).clamp(max=1)
    radiance = torch.lerp(radiance, sky_color, added_sky)
    return Scene(radiance, depth.maximum(added_sky), sky_mask.maximum(added_sky))


def augment_scene(scene: Scene, types: HazeTypes, rng: ParameterSampler) -> Scene:
    """Vary saturation, shading and exposure towards overcast and indoor light, and add surfaces of low texture."""
    gray = to_gray(scene.radiance)
    chroma = to_chroma(scene.radiance)
    chroma = chroma - chroma.mean((2, 3), keepdim=True) * rng.uniform(0, 0.8)
    chroma = chroma * torch.where(types.smoke, rng.uniform(0.3, 0.95), rng.uniform(0.5, 1.2)) * rng.bernoulli(0.96)
    illumination = apply_blur(gray, 0.06) + 0.08
    diffusion = rng.bernoulli(0.4 + 0.2 * types.smoke) * rng.uniform(0, 1) * (1 - scene.sky_mask)
    radiance = ((gray + chroma) * (compute_mean(illumination) / illumination) ** diffusion).clamp(0, 1)
    scene = _add_flat_surface(scene._replace(radiance=radiance), gray - illumination + 0.08, types, rng)

    radiance = scene.radiance * rng.sample_tint(-rng.uniform(0, 0.08) * types.smoke)
    radiance = radiance.clamp(1e-4, 1) ** torch.where(types.night, rng.uniform(1.1, 1.9), rng.uniform(0.85, 1.15))
    mean = torch.where(types.night, rng.uniform(0.08, 0.35), rng.uniform(0.28, 0.55) + 0.08 * types.uneven_smoke)
    radiance = apply_exposure(radiance, 0.6 * (mean.logit() - compute_mean(radiance).logit(0.03)))
    black_level = 0.08 * rng.uniform().square() * ~types.night
    return scene._replace(radiance=black_level + radiance * (rng.uniform(0.85, 1.08) - black_level))


def add_foreground(scene: Scene, types: HazeTypes, rng: ParameterSampler) -> tuple[Scene, Tensor]:
    """Occlude some fog scenes with ragged parts of another photo, which stand for nearby foliage. Return their mask."""
    size = scene.radiance.shape[2]
    foreground = apply_exposure(scene.radiance.roll(1, 0), rng.independent_uniform(-1.2, 0))
    gray = to_gray(foreground)
    coverage = rng.sample_field(size, 6, 0.75) + 3 * (apply_blur(gray, 0.03) - gray) - rng.independent_uniform(0, 1)
    mask = (6 * coverage).clamp(0, 1) * (types.fog & rng.bernoulli(0.2))
    return Scene(torch.lerp(scene.radiance, foreground, mask), scene.depth, scene.sky_mask * (1 - mask)), mask


def _add_flat_surface(scene: Scene, texture: Tensor, types: HazeTypes, rng: ParameterSampler) -> Scene:
    """Paint a wedge that stands for a road in fog, and otherwise a wall. It must not be taken for dense haze."""
    size = texture.shape[2]
    rows = torch.linspace(-1, 1, size, device=rng.device)[:, None]
    angle = torch.where(types.fog, rng.normal(0.2), rng.independent_uniform(0, 2 * torch.pi))
    along = rows * angle.cos() + rows.T * angle.sin() - rng.independent_uniform(-0.1, 0.8)
    across = rows.T * angle.cos() - rows * angle.sin() - rng.independent_uniform(-0.5, 0.5)
    edge_distance = along - across.abs() * rng.independent_uniform().square()
    mask = (edge_distance * size / 3).clamp(0, 1) * (rng.bernoulli(0.35) & ~types.uneven_smoke)
    level = torch.where(types.fog, rng.independent_uniform(0.15, 0.55), rng.independent_uniform(0.1, 0.85))
    level = level * (0.15 * rng.sample_field(size, 3)).exp() * (1 + texture * rng.independent_uniform().square())
    road_depth = (0.75 * (1 - rows)).clamp(max=1).expand_as(scene.depth)
    return Scene(
        torch.lerp(scene.radiance, level * rng.sample_tint(rng.normal(0.06) - 0.03, 0.03), mask),
        torch.lerp(scene.depth, road_depth, mask * types.fog),
        scene.sky_mask * (1 - mask),
    )
