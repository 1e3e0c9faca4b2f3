"""The baselines: the dark channel prior, CLAHE, LoRA and full fine-tuning."""

from __future__ import annotations

import copy
import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from kornia.filters import guided_blur
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from drn_adapter import AdaptedModel, Recipe
from drn_adapter.data.sampling import SampleStream
from drn_adapter.data.sources import ImageSource
from drn_adapter.media.image import tensor_to_pil
from drn_adapter.methods import Networks, Run, method_for
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.precision import AutocastWrapper, Precision
from drn_adapter.ops.color import to_gray
from drn_adapter.ops.filters import compute_dark_channel
from drn_adapter.training.distributed import DistributedContext
from drn_adapter.training.optimization import create_training_steps

LORA_RANK = 8


def dehaze_with_dark_channel(hazy: Tensor) -> Tensor:
    """Apply He, Sun and Tang's dark channel prior with its usual settings and a guided filter.

    Args:
        hazy: 1 x 3 x H x W RGB in [0, 1].

    Returns:
        The dehazed image, of the same shape and not clamped.
    """
    dark_channel = compute_dark_channel(hazy).flatten()
    airlight_pixels = hazy.flatten(2)[..., dark_channel.topk(max(1, len(dark_channel) // 1000)).indices]
    airlight = airlight_pixels.mean(2).clamp_min(1e-3)[..., None, None]
    coarse_transmission = 1 - 0.95 * compute_dark_channel(hazy / airlight)
    transmission = guided_blur(to_gray(hazy), coarse_transmission, 61, 1e-3, "replicate", separable=True)
    return (hazy - airlight) / transmission.clamp_min(0.1) + airlight


def equalize_lightness(hazy: Tensor) -> Tensor:
    """Apply OpenCV's CLAHE, with a clip limit of 2, to the lightness of 1 x 3 x H x W RGB in [0, 1]."""
    import cv2

    lab = cv2.cvtColor(np.array(tensor_to_pil(hazy[0])), cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(clipLimit=2).apply(lab[..., 0])
    return torch.from_numpy(cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)).permute(2, 0, 1)[None] / 255


def add_lora(base: RGBModelWrapper) -> RGBModelWrapper:
    """Return a copy of `base` with PEFT's LoRA on every ungrouped convolution and linear layer."""
    model = copy.deepcopy(base.model)
    target_modules = [
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    inject_adapter_in_model(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=target_modules), model)
    return RGBModelWrapper(model.eval(), base.io)


def unfreeze_model(base: RGBModelWrapper) -> RGBModelWrapper:
    """Return a copy of `base` with all parameters trainable."""
    return RGBModelWrapper(copy.deepcopy(base.model).requires_grad_(), base.io)


class BaselineNetworks(Networks):
    """Networks whose student is any trainable module. `adapted` is the base model with no blocks."""

    def __init__(self, student: nn.Module, base: RGBModelWrapper, precision: Precision) -> None:
        super().__init__(AdaptedModel(base.model, [], [], base.io), precision)
        self.student = AutocastWrapper(RGBModelWrapper(student, base.io), precision)


def start_training(
    student: nn.Module,
    base: RGBModelWrapper,
    image_directory: Path,
    recipe: Recipe,
    seed: int,
    steps: range,
    precision: Precision,
) -> Iterator[Tensor]:
    """Set up the training loop of `adapt` for any trainable module. Targets are computed before this returns.

    Args:
        student: The module to train, with the I/O specification of `base`.
        base: The frozen teacher.
        image_directory: The hazy training images.
        recipe: The training configuration.
        seed: Seeds the data order and the augmentation.
        steps: The step indices to run.
        precision: The precision of the forward passes.

    Returns:
        An iterator that runs one step per item and yields its loss.
    """
    random.seed(seed)
    rng = random.Random(f"{seed} 0")
    method = method_for(recipe)(recipe)
    source = ImageSource(
        image_directory, base.io, DistributedContext(), method.photo_side, skip_range_check=True, input_key=None
    )
    stream = SampleStream(source, lambda sample: method.prepare(sample.to(get_device_and_dtype(base)[0])), rng)
    networks = (
        Networks(student, precision)
        if isinstance(student, AdaptedModel)
        else BaselineNetworks(student, base, precision)
    )
    return create_training_steps(method, iter(stream), Run(networks, steps, rng), recipe)


def measure_step_seconds(steps: Iterator[Tensor]) -> float:
    """Exhaust `steps`, and return the mean CPU time per step after one warmup step."""
    next(steps).item()
    start = time.process_time()
    step_count = len([loss.item() for loss in steps])
    return (time.process_time() - start) / step_count
