"""Attach untrained blocks to a model, and list the layers that can take one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from drn_adapter.adapter.adapted_model import AdaptedModel, create_frozen_base
from drn_adapter.block_config import BlockConfig
from drn_adapter.blocks import build_block, count_parameters
from drn_adapter.blocks.base import disable_autocast
from drn_adapter.errors import ConfigurationError, ModelError
from drn_adapter.model.features import OUTPUT_LAYER
from drn_adapter.model.io import ModelIO, get_device_and_dtype, parse_model_io
from drn_adapter.model.layers import LayerTrace, match_layers, select_layers, trace_layers
from drn_adapter.model.probing import infer_model_io, make_probe_input
from drn_adapter.ops.seeding import seed_rngs
from drn_adapter.recipe import Recipe, RecipeLike, get_recipe

logger = logging.getLogger("drn_adapter")

RELATIVE_EPSILON = 1e-2  # Limits the amplification of a constant channel by instance normalization.
# Beside an output block, DRN blocks train on crops. Features far above `scale` make a block nearly independent of their
# statistics, which differ between a crop and an image.
DETAIL_SCALE = 1 / 8
MIN_PARAMETER_BUDGET = 16_000


@dataclass(frozen=True)
class LayerInfo:
    """A layer that can take a block.

    Attributes:
        name: The name in `named_modules()`, or "@output".
        shape: The output shape of its first call on the probe input.
        channels: The channel count of that output.
        calls: The number of calls in one forward pass.
        picked: Whether the recipe selects the layer.
    """

    name: str
    shape: tuple[int, ...]
    channels: int
    calls: int
    picked: bool


def inject(
    model: nn.Module,
    layers: Sequence[str] | None = None,
    *,
    io: ModelIO | Mapping[str, Any] | None = None,
    example: Tensor | None = None,
    recipe: RecipeLike = "default",
) -> AdaptedModel:
    """Attach untrained blocks to a frozen copy of `model`.

    Args:
        model: The base model. It is not modified.
        layers: Layer names or glob patterns. With None, `recipe` selects the layers. The default recipe adds an
            output block in both cases, and `["@output"]` requests that block alone.
        io: The model's I/O specification, or a dict of its fields. Without an explicit range, RGB in [0, 1] is
            assumed and checked.
        example: An N x 3 x H x W float batch in the model's input range, used to trace the layers.
        recipe: "default", "paper", a `Recipe` or a dict of its fields.

    Returns:
        An `AdaptedModel` whose output equals the model's, and whose blocks require gradients.

    Raises:
        ConfigurationError: An argument is invalid, or `layers` names a layer that cannot take a block.
        ModelError: The model cannot be copied or probed.
    """
    recipe = get_recipe(recipe)
    patterns = [layers] if isinstance(layers, str) else layers
    if patterns is not None and not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        raise ConfigurationError(
            f"layers must be a list of one or more names, or None, got {layers!r}.", parameters=["layers"]
        )
    feature_patterns = [pattern for pattern in patterns or [] if pattern != OUTPUT_LAYER]
    with _prepare_probing(model) as base:
        io = infer_model_io(base, parse_model_io(io))
        configs = []
        if feature_patterns:
            trace = trace_layers(base, io, example)
            configs = _build_block_configs(match_layers(trace, feature_patterns), trace, recipe)
        elif patterns is None and recipe.feature_layers:
            trace, selected = _trace_and_select_layers(base, io, example, recipe)
            configs = _build_block_configs(selected, trace, recipe)
        if recipe.output_block or OUTPUT_LAYER in (patterns or []):
            configs.append(BlockConfig(OUTPUT_LAYER, "haze"))
        with seed_rngs(0):  # Probing may have advanced the generators.
            return AdaptedModel(base, configs, [build_block(config) for config in configs], io)


def find_layers(
    model: nn.Module,
    *,
    io: ModelIO | Mapping[str, Any] | None = None,
    example: Tensor | None = None,
    recipe: RecipeLike = "default",
) -> list[LayerInfo]:
    """List the layers of `model` that can take a block.

    Args:
        model: The base model. It is not modified.
        io: The model's I/O specification, as for `inject`.
        example: An N x 3 x H x W float batch in the model's input range, used to trace the layers.
        recipe: The recipe whose selection `LayerInfo.picked` reports.

    Returns:
        One entry for each layer in execution order, then one for "@output".
    """
    recipe = get_recipe(recipe)
    with _prepare_probing(model) as base:
        io = infer_model_io(base, parse_model_io(io))
        trace, selected = _trace_and_select_layers(base, io, example, recipe)
    model_input = make_probe_input(base, io) if example is None else example
    return [
        *(
            LayerInfo(name, calls[0].shape, calls[0].channels, len(calls), name in selected)
            for name, calls in trace.get_usable_layers().items()
        ),
        LayerInfo(OUTPUT_LAYER, tuple(model_input.shape), 3, 1, recipe.output_block),
    ]


@contextmanager
def _prepare_probing(model: nn.Module) -> Iterator[nn.Module]:
    """Yield a frozen copy of `model`, with inference mode and autocast disabled and the generators seeded."""
    base = create_frozen_base(model)
    device, _ = get_device_and_dtype(base)
    with torch.inference_mode(False), seed_rngs(0), disable_autocast(device):
        yield base


def _trace_and_select_layers(
    base: nn.Module, io: ModelIO, example: Tensor | None, recipe: Recipe
) -> tuple[LayerTrace, list[str]]:
    """Select the recipe's feature layers. With an output block, warn and select none if none is usable."""
    try:
        trace = trace_layers(base, io, example)
    except ModelError as error:
        if example is not None or not recipe.output_block:
            raise
        logger.warning("Using only the output block, because tracing the layers failed. %s", error)
        return LayerTrace([]), []
    if not recipe.feature_layers:
        return trace, []
    parameter_budget = max(MIN_PARAMETER_BUDGET, sum(weight.numel() for weight in base.parameters()) / 10)
    if not recipe.output_block:
        return trace, select_layers(base, trace, recipe.feature_layers, parameter_budget)
    names = select_layers(base, trace, recipe.feature_layers, parameter_budget) if trace.get_usable_layers() else []
    while recipe.kernel_size == 1 and count_parameters(_build_block_configs(names, trace, recipe)) > parameter_budget:
        names.remove(max(names, key=lambda name: trace.calls[name][0].channels))
    if trace.get_usable_layers() and not names:
        logger.warning(
            "Using only the output block, because no layer can take a block of at most %d parameters.", parameter_budget
        )
    return trace, names


def _build_block_configs(names: list[str], trace: LayerTrace, recipe: Recipe) -> list[BlockConfig]:
    configs: dict[tuple[str, int, int], BlockConfig] = {}
    for name in names:
        checkpointed = any(call.checkpointed for call in trace.calls[name])
        for call in trace.calls[name]:
            config = BlockConfig(
                name, "drn", call.channels, call.axis, call.key, recipe.kernel_size, checkpointed=checkpointed
            )
            if recipe.rescale_features:
                # Each output sums over all channels, so the gain is inversely proportional to their count.
                gain = min(1, (1 if recipe.output_block else 3) / call.channels)
                scale = call.std * (DETAIL_SCALE if recipe.output_block else 1)
                config = replace(config, scale=scale, epsilon=RELATIVE_EPSILON, gain=gain)
            configs.setdefault((name, call.axis, call.channels), config)
    return list(configs.values())
