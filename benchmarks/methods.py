"""Every method in the quality benchmark, as a function from hazy RGB to dehazed RGB."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from benchmarks.baselines import (
    add_lora,
    dehaze_with_dark_channel,
    equalize_lightness,
    measure_step_seconds,
    start_training,
    unfreeze_model,
)
from drn_adapter import AdaptedModel, Recipe, adapt
from drn_adapter.cli.models import parse_arguments
from drn_adapter.evaluation.estimate import estimate_clear_image
from drn_adapter.model.io import RGBModelWrapper
from drn_adapter.model.precision import AutocastWrapper, Precision

BASELINES = {"lora": add_lora, "fine-tune": unfreeze_model}
METHOD_NAMES = ["input", "base", "dark-channel", "clahe", "pretrained", "default", "paper", *BASELINES]


@dataclass
class TrainedMethod:
    """A trained method. `seconds` is CPU time, which is insensitive to other load. Run on one thread."""

    dehaze: Callable[[Tensor], Tensor]
    seconds: float = 0
    steps: int = 0
    parameter_count: int = 0
    adapted: AdaptedModel | None = None


@dataclass
class MethodConfig:
    name: str
    recipe: Recipe
    steps: int | None
    layers: list[str] | None
    clear: str | None


def parse_method(spec: str) -> MethodConfig:
    """Parse a method specification.

    Args:
        spec: A name with recipe overrides, such as `paper:phase=0,steps=300` or `fine-tune:recipe=paper`.
            `layers=a+b` and `clear=DIRECTORY` are passed to `adapt`.

    Returns:
        The configuration.
    """
    name, _, settings = spec.partition(":")
    if name not in METHOD_NAMES:
        raise typer.BadParameter(f"Unknown method {name!r}. Expected one of {', '.join(METHOD_NAMES)}.")
    overrides: dict[str, Any] = parse_arguments(settings.split(",") if settings else [])[1]
    steps = overrides.pop("steps", None)
    layers = overrides.pop("layers", None)
    clear = overrides.pop("clear", None)
    recipe = Recipe.named(overrides.pop("recipe", "paper" if name == "paper" else "default"), **overrides)
    return MethodConfig(name, recipe, steps, layers and str(layers).split("+"), clear)


def make_method(
    spec: str,
    base: RGBModelWrapper,
    image_directory: Path,
    seed: int,
    get_budget_seconds: Callable[[], float],
    precision: Precision = "float32",
) -> TrainedMethod:
    """Build a method, and train it if it has parameters.

    Args:
        spec: As for `parse_method`.
        base: The frozen base model.
        image_directory: The hazy training images.
        seed: The training seed.
        get_budget_seconds: Returns the CPU time that a baseline trains for, unless `spec` sets `steps`.
        precision: The precision of training and inference.

    Returns:
        The method with its training cost.
    """
    config = parse_method(spec)
    untrained: dict[str, Callable[[Tensor], Tensor]] = {
        "input": lambda hazy: hazy,
        "base": AutocastWrapper(base, precision),
        "dark-channel": dehaze_with_dark_channel,
        "clahe": equalize_lightness,
        "pretrained": lambda hazy: estimate_clear_image(hazy, AutocastWrapper(base, precision)(hazy).cpu()),
    }
    if config.name in untrained:
        return TrainedMethod(untrained[config.name])
    if config.name in BASELINES:
        return _train_baseline(config, base, image_directory, seed, get_budget_seconds, precision)
    start = time.process_time()
    adapted = adapt(
        base.model,
        image_directory,
        config.layers,
        clear=config.clear,
        io=base.io,
        recipe=config.recipe,
        steps=config.steps,
        seed=seed,
        save_to=None,
        progress=False,
        precision=precision,
    )
    seconds = time.process_time() - start
    steps = adapted.record.steps if adapted.record else 0
    parameter_count = sum(weight.numel() for weight in adapted.blocks.parameters())
    return TrainedMethod(
        AutocastWrapper(RGBModelWrapper(adapted, adapted.io), precision), seconds, steps, parameter_count, adapted
    )


def _train_baseline(
    config: MethodConfig,
    base: RGBModelWrapper,
    image_directory: Path,
    seed: int,
    get_budget_seconds: Callable[[], float],
    precision: Precision,
) -> TrainedMethod:
    """Train a baseline. Only its optimizer steps count towards the time budget."""
    torch.manual_seed(seed)
    make_trainable = BASELINES[config.name]
    steps = config.steps
    if steps is None:
        trial_steps = start_training(
            make_trainable(base).model, base, image_directory, config.recipe, seed, range(8), precision
        )
        steps = math.ceil(get_budget_seconds() / measure_step_seconds(trial_steps))
    student = make_trainable(base)
    losses = start_training(student.model, base, image_directory, config.recipe, seed, range(steps), precision)
    start = time.process_time()
    list(losses)
    parameter_count = sum(weight.numel() for weight in student.parameters() if weight.requires_grad)
    return TrainedMethod(AutocastWrapper(student, precision), time.process_time() - start, steps, parameter_count)
