"""Temporary forward hooks, and conversion of layer outputs to N x C x H x W feature maps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

OUTPUT_LAYER = "@output"
"""The reserved layer name for the image that the model returns."""


def to_feature_maps(features: Tensor, axis: int) -> Tensor:
    """Reshape `features`, with three or more dimensions and channels at `axis`, to N x C x H x W."""
    features = features.movedim(axis, 1)
    return features[..., None] if features.ndim == 3 else features.flatten(2, -2)


def from_feature_maps(maps: Tensor, reference: Tensor, axis: int) -> Tensor:
    """Invert `to_feature_maps`. The result is contiguous if `reference` is, since the model may call `.view` on it."""
    features = maps.reshape(reference.movedim(axis, 1).shape).movedim(1, axis)
    return features.contiguous() if reference.is_contiguous() else features


@contextmanager
def register_temporary_hooks(model: nn.Module, names: Sequence[str], hook: Callable[[str, Any], Any]) -> Iterator[None]:
    """Call `hook(name, output)` after each named layer. A return value other than None replaces the output."""

    def call_hook(name: str, layer: nn.Module, args: Any, output: Any) -> Any:
        return hook(name, output)

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(call_hook, name)))
        yield


def ensure_requires_grad(image: Tensor) -> Tensor:
    """Make `image` require gradients in grad mode. Otherwise reentrant checkpointing passes none to a block."""
    return image.detach().requires_grad_().clone() if torch.is_grad_enabled() and not image.requires_grad else image
