"""Compute the fingerprint of a base model, independently of its device and precision."""

import hashlib

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drn_adapter.adapter.fingerprint import GRID_SIZE, SAMPLE_COUNT, DtypeName, Fingerprint, OutputSignature
from drn_adapter.blocks.base import disable_autocast
from drn_adapter.model.io import ModelIO, RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.state import preserve_module_state
from drn_adapter.ops.seeding import seed_rngs

MAX_FLOAT16 = 65504.0
SCENE_SIZE = 64
HALF_DTYPE_NAMES: dict[torch.dtype, DtypeName] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def compute_output_signature(model: nn.Module, io: ModelIO) -> OutputSignature:
    """Run `model` on the fixed scene and summarize its output. Dropout is disabled: its masks differ by device."""
    device, dtype = get_device_and_dtype(model)
    with torch.no_grad(), seed_rngs(0), disable_autocast(device), preserve_module_state(model):
        for layer in model.modules():
            if isinstance(layer, DROPOUT_TYPES):
                layer.eval()
        output = RGBModelWrapper(model, io)(_make_fixed_scene()).float().cpu().nan_to_num().clamp(-10, 10)
    gradient = (output - output.roll((1, 1), (2, 3))).abs()
    cells = F.adaptive_avg_pool2d(torch.cat([output, gradient], 1), GRID_SIZE).flatten().tolist()
    return OutputSignature([round(value, 5) for value in cells], HALF_DTYPE_NAMES.get(dtype, "float32"))


def compute_fingerprint(model: nn.Module, response: OutputSignature | None = None) -> Fingerprint:
    """Sample the parameters and running statistics of `model`. `response` covers other buffers, which may be caches."""
    statistics = [
        # A layer in training mode does not read its running statistics, and every call changes them.
        torch.zeros_like(buffer) if layer.training else buffer
        for layer in model.modules()
        if getattr(layer, "track_running_stats", False)
        for buffer in layer.buffers(recurse=False)
    ]
    weights = (*model.parameters(), *statistics)
    tensors = [tensor.detach() for tensor in weights if tensor.is_floating_point() and tensor.numel()]
    shapes = hashlib.sha256(str([list(tensor.shape) for tensor in tensors]).encode()).hexdigest()[:16]
    parameter_count = sum(weight.numel() for weight in model.parameters())
    return Fingerprint(parameter_count, shapes, [*map(_sample_weights, tensors)], response)


def _sample_weights(tensor: Tensor) -> list[float]:
    values = tensor.flatten().float().nan_to_num().clamp(-MAX_FLOAT16, MAX_FLOAT16)
    indices = [n * (len(values) - 1) // (SAMPLE_COUNT - 1) for n in range(SAMPLE_COUNT)]
    return [float(f"{value:.4e}") for value in (values.abs().mean().item(), *values[indices].tolist())]


def _make_fixed_scene() -> Tensor:
    """Return hazy sinusoids. They are part of the file format, so they depend on no generator or other module."""
    x = torch.linspace(0, 1, SCENE_SIZE, dtype=torch.float32, device="cpu")
    y = x[:, None]
    channels = [(7 * n * x + 5 * y).sin() * (30 * x * y + 9 * y + n).cos() for n in (1, 2, 3)]
    clear = 0.45 + 0.4 * torch.stack(channels)[None]
    transmission = 0.35 + 0.4 * y
    return clear * transmission + 0.85 * (1 - transmission)
