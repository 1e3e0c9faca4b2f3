"""Train the built-in dehazer from scratch, on generated scenes only: `python -m scripts.pretrain_demo_dehazer`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

from drn_adapter.demo.network import WEIGHTS_PATH, SmallDehazer
from drn_adapter.ops.synthetic import add_haze, generate_scene, generate_smooth_field

SCENE_COUNT = 1500


def _add_uniform_haze(scene: Tensor, generator: torch.Generator) -> Tensor:
    """Add bright, gray, near-uniform haze, as in synthetic training sets."""
    visibility, brightness = torch.rand(2, generator=generator)
    transmission = (
        0.45 + 0.45 * visibility + 0.05 * generate_smooth_field(scene.shape[-2], scene.shape[-1], 2, generator)
    )
    return add_haze(scene, transmission, 0.8 + 0.2 * brightness)


def train_on_uniform_haze(
    model_factory: Callable[[], nn.Module], steps: int, batch_size: int, size: int, learning_rate: float
) -> nn.Module:
    """Train a dehazer with an L1 loss on generated scenes. This sets torch's global seed to 0.

    Args:
        model_factory: Returns a model that maps N x 3 x H x W RGB in [0, 1] to the same shape.
        steps: The number of optimizer steps.
        batch_size: The number of scenes per step.
        size: The height and width of a scene, in pixels.
        learning_rate: The peak learning rate of the one-cycle schedule.

    Returns:
        The trained model, in training mode.
    """
    generator = torch.manual_seed(0)
    scenes = torch.stack([generate_scene(size, size, generator, 10 + index % 90) for index in range(SCENE_COUNT)])
    model = model_factory().train()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=steps)
    for _ in trange(steps):
        clear = scenes[torch.randint(SCENE_COUNT, (batch_size,))]
        hazy = torch.stack([_add_uniform_haze(scene, generator) for scene in clear])
        optimizer.zero_grad()
        output = model(hazy)
        F.l1_loss(output, clear.to(output)).backward()
        optimizer.step()
        scheduler.step()
    return model


if __name__ == "__main__":
    trained_model = train_on_uniform_haze(SmallDehazer, steps=2500, batch_size=12, size=96, learning_rate=3e-3)
    save_file(trained_model.state_dict(), WEIGHTS_PATH)
