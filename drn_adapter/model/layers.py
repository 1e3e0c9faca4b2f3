"""Trace a model to find the layers that can take a block, and select among them."""

import difflib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

from drn_adapter.errors import ConfigurationError, ModelError, format_exception_summary, reraise_out_of_memory
from drn_adapter.model.containers import Key, get_item, get_tensors, replace_item
from drn_adapter.model.features import (
    OUTPUT_LAYER,
    ensure_requires_grad,
    from_feature_maps,
    register_temporary_hooks,
    to_feature_maps,
)
from drn_adapter.model.frozen import strip_wrapper_names
from drn_adapter.model.io import ModelIO, get_device_and_dtype
from drn_adapter.model.probing import make_probe_input
from drn_adapter.model.state import preserve_module_state
from drn_adapter.ops.dtypes import upcast_to_float32

FIND_LAYERS_HINT = "find_layers(model) lists the layers that can take a block."
OUTPUT_ONLY_HINT = f"To adapt only the output, pass layers=[{OUTPUT_LAYER!r}]."
MIN_SIZE_DIFFERENCE = 65  # Pixels between the two traced sizes. Internal padding can hide a smaller difference.
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Axis = Literal[1, -1]


@dataclass
class LayerCall:
    """One call of a layer that returned features."""

    shape: tuple[int, ...]
    key: Key
    axis: Axis = 1
    std: float = 1.0
    sensitivity: float = 0.0  # The gradient norm for a per-channel gain and shift; 0 if no gradient flows.
    checkpointed: bool = False

    @property
    def channels(self) -> int:
        return self.shape[self.axis]


@dataclass
class LayerTrace:
    """The calls of each layer that was called, in the order in which the layers finish."""

    names: list[str]  # All submodules, including those that are never called.
    calls: dict[str, list[LayerCall]] = field(default_factory=lambda: defaultdict(list))

    def get_rejection_reason(self, name: str) -> str | None:
        """Return the reason why layer `name` cannot take a block, or None if it can."""
        if name not in self.calls:
            return "is never called, so a hook on it would not run"
        if not self.calls[name]:
            return "cannot take a block: it returns no float tensor with channels and positions"
        if not any(call.sensitivity > 0 for call in self.calls[name]):
            return "receives no gradient from the output, so its block cannot be trained"
        return None

    def get_usable_layers(self) -> dict[str, list[LayerCall]]:
        """Return the calls of each layer that can take a block, by name."""
        return {name: calls for name, calls in self.calls.items() if self.get_rejection_reason(name) is None}


def trace_layers(model: nn.Module, io: ModelIO, example: Tensor | None = None) -> LayerTrace:
    """Run `model` at two sizes to find each layer's channel axis, and once with gradients for its sensitivity.

    Args:
        model: A frozen model.
        io: Its completed I/O specification.
        example: An N x 3 x H x W float batch in the model's input range. The default is a synthetic hazy image.

    Returns:
        The calls of each layer on `example`.

    Raises:
        ModelError: The forward or backward pass fails for a reason other than memory.
    """
    if example is not None and not (isinstance(example, Tensor) and example.ndim == 4 and example.is_floating_point()):
        actual = f"{example.dtype} {tuple(example.shape)}" if isinstance(example, Tensor) else type(example).__name__
        raise ConfigurationError(
            f"example must be an N x 3 x H x W float tensor, got {actual}.", parameters=["example"]
        )
    step = math.ceil(MIN_SIZE_DIFFERENCE / (io.multiple_of or 1))
    probes = (make_probe_input(model, io, extra_multiples) for extra_multiples in itertools.count(0, step))
    model_input = next(probes) if example is None else example.detach().to(*get_device_and_dtype(model))
    resized_input = next(
        probe
        for probe in probes
        if all(abs(probe.shape[axis] - model_input.shape[axis]) >= MIN_SIZE_DIFFERENCE for axis in (2, 3))
    )
    trace = _record_shapes(model, model_input)
    resized_trace = _record_shapes(model, resized_input)
    for name, calls in trace.calls.items():
        for call, resized_call in zip(calls, resized_trace.calls.get(name, []), strict=False):
            call.axis = _find_invariant_axis(call.shape, resized_call.shape) or call.axis
    _measure_sensitivity(model, io, model_input, trace)
    return trace


def select_layers(model: nn.Module, trace: LayerTrace, count: int, parameter_budget: float) -> list[str]:
    """Split the model's stages into `count` segments, and select the most sensitive stage of each.

    Args:
        model: The traced model.
        trace: The result of `trace_layers`.
        count: The maximum number of layers.
        parameter_budget: Layers are preferred if `count` 1 x 1 blocks of their width fit in this many parameters.

    Returns:
        The layer names, in execution order.

    Raises:
        ModelError: No layer can take a block.
    """
    names = list(trace.get_usable_layers())
    if not names:
        raise ModelError(
            f"No layer inside the model can take a block. {OUTPUT_ONLY_HINT}",
            suggested_values={"layers": [OUTPUT_LAYER]},
        )
    for is_preferred in (
        lambda calls: len(calls) == 1,
        lambda calls: calls[0].channels < torch.Size(calls[0].shape[1:]).numel(),  # Larger than a 1 x 1 map.
        lambda calls: calls[0].channels > 3,  # Neither a mask nor an image.
    ):
        names = [name for name in names if is_preferred(trace.calls[name])] or names
    names = _find_stages(model, names) or names
    names = [name for name in names if 3 * trace.calls[name][0].channels ** 2 * count <= parameter_budget] or names
    composite_names = [name for name in names if _count_weighted_layers(model.get_submodule(name)) > 1]
    if len(composite_names) >= count:
        names = composite_names
    segments = (names[len(names) * index // count : len(names) * (index + 1) // count] for index in range(count))
    return [max(segment, key=lambda name: trace.calls[name][0].sensitivity) for segment in segments if segment]


def match_layers(trace: LayerTrace, patterns: Sequence[str]) -> list[str]:
    """Resolve layer names and glob patterns.

    Args:
        trace: The result of `trace_layers`.
        patterns: Names or glob patterns. A pattern skips the layers that cannot take a block.

    Returns:
        The matching layer names, without duplicates.

    Raises:
        ConfigurationError: A pattern matches no layer that can take a block.
    """
    layers: list[str] = []
    for pattern in patterns:
        matches = _match_names(trace.names, pattern) or _match_names(trace.names, strip_wrapper_names(pattern))
        if not matches:
            similar_names = difflib.get_close_matches(pattern, [*trace.names, OUTPUT_LAYER], cutoff=0.5)
            hint = f"Did you mean {' or '.join(map(repr, similar_names))}? " if similar_names else ""
            raise ConfigurationError(
                f"The model has no layer {pattern!r}. {hint}{FIND_LAYERS_HINT}", parameters=["layers"]
            )
        usable = [name for name in matches if trace.get_rejection_reason(name) is None]
        if not usable:
            raise ConfigurationError(
                f"Layer {matches[0]!r} {trace.get_rejection_reason(matches[0])}. {FIND_LAYERS_HINT}",
                parameters=["layers"],
            )
        layers += usable
    return list(dict.fromkeys(layers))


def _find_stages(model: nn.Module, names: list[str]) -> list[str]:
    """Return the outermost modules in `names` that contain at least one and at most half of the weighted layers."""
    max_count = max(1, _count_weighted_layers(model) / 2)
    stages = {name for name in names if 0 < _count_weighted_layers(model.get_submodule(name)) <= max_count}
    return [name for name in names if name in stages and not any(name.startswith(f"{outer}.") for outer in stages)]


def _count_weighted_layers(module: nn.Module) -> int:
    return sum(next(layer.parameters(recurse=False), None) is not None for layer in module.modules())


def _match_names(names: list[str], pattern: str) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def _find_feature_keys(output: Any) -> list[Key]:
    return [key for key, tensor in get_tensors(output).items() if tensor.is_floating_point() and tensor.ndim >= 3]


def _record_shapes(model: nn.Module, model_input: Tensor) -> LayerTrace:
    trace = LayerTrace([name for name, _ in model.named_modules() if name])
    last_layout: tuple[Axis, int] = (1, 3)  # The channel axis and count of the last convolution or linear layer.

    def record_call(name: str, output: Any) -> None:
        nonlocal last_layout
        layer: Any = model.get_submodule(name)
        if isinstance(getattr(layer, "out_features", None), int):
            last_layout = (-1, layer.out_features)
        elif isinstance(layer, CONVOLUTIONS):
            last_layout = (1, layer.out_channels)
        shapes = {key: tuple(get_item(output, key).shape) for key in _find_feature_keys(output)[:1]}
        trace.calls[name] += [
            LayerCall(shape, key, _infer_channel_axis(shape, *last_layout)) for key, shape in shapes.items()
        ]

    with torch.no_grad(), preserve_module_state(model), register_temporary_hooks(model, trace.names, record_call):
        try:
            model(model_input.clone())
        except RuntimeError as error:
            reraise_out_of_memory(error)
            raise ModelError(
                f"The model fails on a batch of shape {tuple(model_input.shape)}: {format_exception_summary(error)}. "
                "Pass an example that it accepts, or set ModelIO.multiple_of.",
                parameters=["example", "multiple_of"],
            ) from error
    return trace


def _find_invariant_axis(shape: tuple[int, ...], resized_shape: tuple[int, ...]) -> Axis | None:
    """Return the axis whose length is independent of the image size, or None if both 1 and -1 are."""
    if shape[-1] != resized_shape[-1] or shape[-1] == 1:
        return 1
    return -1 if shape[1] != resized_shape[1] or shape[1] == 1 else None


def _infer_channel_axis(shape: tuple[int, ...], last_axis: Axis, last_channel_count: int) -> Axis:
    """Infer the channel axis of fixed-size features, such as token windows or a pooled map."""
    if shape[last_axis] == last_channel_count:
        return last_axis
    return -1 if len(shape) == 3 or shape[1] == shape[2] != shape[3] else 1


def _measure_sensitivity(model: nn.Module, io: ModelIO, model_input: Tensor, trace: LayerTrace) -> None:
    """Set `std`, `checkpointed` and `sensitivity` of each call in `trace`."""
    perturbations: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def add_perturbation(name: str, output: Any) -> Any:
        keys = _find_feature_keys(output)
        # Calls of one shape share a perturbation, so recomputation under activation checkpointing reuses it.
        calls = [call for call in trace.calls[name] if keys and call.shape == get_item(output, keys[0]).shape]
        if not calls:
            return None
        features = get_item(output, keys[0])
        maps = to_feature_maps(features, calls[0].axis)
        values = upcast_to_float32(maps.detach())
        centered = values - values.mean((2, 3), keepdim=True)
        std = centered.square().mean().sqrt().item() or values.abs().mean().item() or 1.0
        for call in calls:
            call.std = std
            call.checkpointed |= not torch.is_grad_enabled()
        zeros = values.new_zeros(2, maps.shape[1], 1, 1).requires_grad_()
        gain, shift = perturbations.setdefault((name, calls[0].shape), zeros)
        perturbed = maps + (gain * centered + shift * std).to(maps.dtype)
        return replace_item(output, keys[0], from_feature_maps(perturbed, features, calls[0].axis))

    with (
        torch.enable_grad(),
        preserve_module_state(model),
        register_temporary_hooks(model, list(trace.calls), add_perturbation),
    ):
        try:
            output = io.from_output(model(ensure_requires_grad(model_input)))
            if output.requires_grad:
                # The direction of further dehazing: lower brightness and higher contrast.
                output.backward(output.detach() - output.detach().mean() - 0.2)
        except RuntimeError as error:
            reraise_out_of_memory(error)
            raise ModelError(
                f"The model cannot run backward ({format_exception_summary(error)}). {OUTPUT_ONLY_HINT}",
                suggested_values={"layers": [OUTPUT_LAYER]},
            ) from error
    for (name, shape), perturbation in perturbations.items():
        for call in trace.calls[name]:
            if call.shape == shape and perturbation.grad is not None:
                call.sensitivity = perturbation.grad.norm().item()
