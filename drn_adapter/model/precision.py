"""Run a model in bfloat16 or channels-last, and benchmark which setting is fastest."""

import logging
import time
from collections import Counter
from typing import Literal, cast, get_args

import torch
from torch import Tensor, nn

from drn_adapter.errors import ConfigurationError, format_exception_summary, reraise_out_of_memory
from drn_adapter.model.io import get_device_and_dtype

Precision = Literal["auto", "float32", "float32-channels-last", "bfloat16", "bfloat16-channels-last"]
MAX_MEAN_SQUARED_ERROR = 10 ** (-46 / 10)  # A PSNR of 46 dB against float32.
MIN_SPEEDUP = 1.15  # Well above timing noise.
WARMUP_SIZE = 64
MIN_CALLS_TO_AUTOTUNE = 32  # Autotuning costs two to eight calls.

logger = logging.getLogger("drn_adapter")


class AutocastWrapper(nn.Module):
    """Runs an image-to-image model with the dtype and memory format of `precision`. "float32" disables autocast."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model = model
        self.precision = precision

    def forward(self, images: Tensor) -> Tensor:
        device, _ = get_device_and_dtype(self.model)
        memory_format = torch.channels_last if self.precision.endswith("channels-last") else torch.contiguous_format
        with torch.autocast(device.type, torch.bfloat16, enabled=self.precision.startswith("bfloat16")):
            return cast(Tensor, self.model(images.to(device).contiguous(memory_format=memory_format)))


class AutotunedPrecisionWrapper(AutocastWrapper):
    """An `AutocastWrapper` that resolves "auto" separately for each power-of-two bucket of input sizes.

    A bucket runs in float32 until it has occurred twice and is expected at least `MIN_CALLS_TO_AUTOTUNE` more times.

    Attributes:
        remaining_calls: The expected number of further calls, which the caller updates.
    """

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__(model, precision)
        self.remaining_calls = 0
        self.call_counts: Counter[int] = Counter()
        self.selected_precisions: dict[int, Precision] = {}

    def forward(self, images: Tensor) -> Tensor:
        bucket = images.numel().bit_length()
        self.call_counts[bucket] += 1
        expected_calls = self.call_counts[bucket] / self.call_counts.total() * self.remaining_calls
        is_frequent = self.call_counts[bucket] > 1 and expected_calls >= MIN_CALLS_TO_AUTOTUNE
        if is_frequent and bucket not in self.selected_precisions:
            self.selected_precisions[bucket] = select_precision(self.precision, self.model, images)
        precision = self.selected_precisions.get(bucket, "float32" if self.precision == "auto" else self.precision)
        return cast(Tensor, AutocastWrapper(self.model, precision)(images))


def check_precision(precision: Precision) -> None:
    """Raise `ConfigurationError` unless `precision` is a value of `Precision`."""
    if precision not in get_args(Precision):
        raise ConfigurationError(
            f"precision must be one of {get_args(Precision)}, got {precision!r}.", parameters=["precision"]
        )


def select_precision(precision: Precision, model: nn.Module, images: Tensor, *, backward: bool = False) -> Precision:
    """Resolve "auto" by benchmarking. Any other `precision` is returned unchanged.

    Args:
        precision: The requested precision.
        model: An image-to-image model.
        images: N x 3 x H x W RGB in [0, 1], with the shape of the real workload.
        backward: Whether to include the backward pass in the timing.

    Returns:
        The fastest setting that is within `MAX_MEAN_SQUARED_ERROR` of float32 and reaches `MIN_SPEEDUP` in two
        separate timings, or "float32" if there is none.
    """
    check_precision(precision)
    if precision != "auto":
        return precision
    warmup_images = images[..., :WARMUP_SIZE, :WARMUP_SIZE]
    _time_model(model, "float32", warmup_images, backward)  # The first call initializes kernels.
    reference, baseline_seconds = _time_model(model, "float32", images, backward)
    timings: dict[Precision, float] = {}
    for candidate in get_args(Precision)[2:]:
        if candidate.startswith("bfloat16") and _is_bfloat16_emulated(get_device_and_dtype(model)[0]):
            continue
        try:
            _time_model(model, candidate, warmup_images, backward)
            output, seconds = _time_model(model, candidate, images, backward)
        except RuntimeError as error:  # The model calls `.view`, or the device lacks bfloat16.
            reraise_out_of_memory(error)
            logger.warning("Skipping precision %r: %s.", candidate, format_exception_summary(error))
            continue
        if seconds * MIN_SPEEDUP < baseline_seconds and (output - reference).square().mean() < MAX_MEAN_SQUARED_ERROR:
            timings[candidate] = seconds
    if not timings:
        return "float32"
    fastest = min(timings, key=timings.__getitem__)
    baseline_seconds = min(baseline_seconds, _time_model(model, "float32", images, backward)[1])
    return fastest if _time_model(model, fastest, images, backward)[1] * MIN_SPEEDUP < baseline_seconds else "float32"


def _is_bfloat16_emulated(device: torch.device) -> bool:
    """Emulation is never faster, and on a CPU one timing can take minutes."""
    if device.type == "cuda":
        return not torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and not any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _time_model(model: nn.Module, precision: Precision, images: Tensor, backward: bool) -> tuple[Tensor, float]:
    start = time.perf_counter()
    with torch.set_grad_enabled(backward):
        output = AutocastWrapper(model, precision)(images)
    if backward:
        output.mean().backward()
        model.zero_grad()
    output = output.detach().clamp(0, 1).cpu()  # The copy synchronizes the device.
    return output, time.perf_counter() - start
