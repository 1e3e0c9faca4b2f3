import math
import mmap
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_hazy_batch, make_pil_image

from drn_adapter import ConfigurationError, inject
from drn_adapter.inference.guided_upsampling import AffineCoefficients, apply_coefficients, apply_coefficients_to_pixels
from drn_adapter.model.precision import AutotunedPrecisionWrapper

LARGE_ARRAY = np.random.default_rng(0).integers(256, size=(1200, 1800, 3), dtype=np.uint8)


class NonUniformDehazer(torch.nn.Module):
    def forward(self, x):
        transmission = torch.linspace(0.45, 0.9, x.shape[3])
        return (x - x.mean((1, 2, 3), keepdim=True)) / transmission + 0.5


def read_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def record_input_pixel_counts(model):
    pixel_counts = []
    model.register_forward_pre_hook(lambda module, args: pixel_counts.append(args[0][0, 0].numel()))
    return pixel_counts


@pytest.mark.parametrize(
    ("height", "max_pixels", "expected_pixel_count"),
    [(1200, None, 512 * 512), (1080, None, 1080 * 1800), (1200, 1e5, 100_000), (1200, math.inf, 1200 * 1800)],
)
def test_dehaze_downsamples_only_above_limit(height, max_pixels, expected_pixel_count):
    adapted = inject(torch.nn.Identity())
    pixel_counts = record_input_pixel_counts(adapted)
    adapted.dehaze(LARGE_ARRAY[:height], max_pixels=max_pixels)
    (pixel_count,) = pixel_counts
    assert 0.99 * expected_pixel_count <= pixel_count <= expected_pixel_count


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_activations_of_large_image_do_not_stay_resident():
    released_bytes = []

    def fragment_heap(module, args):
        torch.empty(30_000_000, dtype=torch.uint8)  # Once this is freed, glibc puts smaller blocks on its heap.
        activations = [torch.ones(2_000_000) for _ in range(40)]
        peak_bytes = read_resident_bytes()
        del activations[::2]
        deadline = time.monotonic() + 10
        while peak_bytes - read_resident_bytes() < 100e6 and time.monotonic() < deadline:
            time.sleep(0.01)
        released_bytes.append(peak_bytes - read_resident_bytes())

    adapted = inject(torch.nn.Identity())
    adapted.register_forward_pre_hook(fragment_heap)
    adapted.dehaze(LARGE_ARRAY)
    assert released_bytes[0] >= 100e6


def test_large_image_is_dehazed_on_thread_that_outlives_main_thread():
    script = """
import threading, torch, drn_adapter
adapted = drn_adapter.inject(torch.nn.Identity())
adapted.dehaze(torch.rand(3, 64, 64))
def dehaze_after_main_thread():
    threading.main_thread().join()
    print(adapted.dehaze(torch.rand(3, 1200, 1800)).shape[2])
threading.Thread(target=dehaze_after_main_thread).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1800\n"


@pytest.mark.parametrize(
    ("trust_bias", "strength", "expected_pixel_count"), [(-99, 1, 36_864), (99, 1, 512 * 512), (-99, 0.5, 512 * 512)]
)
def test_large_image_reaches_only_model_that_affects_result(trust_bias, strength, expected_pixel_count):
    adapted = inject(NonUniformDehazer())
    adapted.strength = strength
    adapted.output_block.weight.data.fill_(1)
    adapted.output_block.bias.data.fill_(trust_bias)
    adapted.output_block.detail_weights.data.fill_(-0.5)
    image = make_hazy_batch(1, 1200, 1800)[0]
    expected = adapted.dehaze(image, max_pixels=512 * 512)
    pixel_counts = record_input_pixel_counts(adapted.base)
    torch.testing.assert_close(adapted.dehaze(image), expected)
    assert max(pixel_counts) == pytest.approx(expected_pixel_count, rel=0.02)


def test_large_image_passes_through_forward_hook_under_no_trust():
    adapted = inject(torch.nn.Identity())
    adapted.output_block.weight.data.fill_(1)
    adapted.output_block.bias.data.fill_(-99)
    adapted.register_forward_hook(lambda module, args, output: args[0])
    assert np.array_equal(adapted.dehaze(LARGE_ARRAY), LARGE_ARRAY)


def test_forward_never_downsamples():
    adapted = inject(torch.nn.Identity())
    pixel_counts = record_input_pixel_counts(adapted.base)
    adapted(torch.zeros(1, 3, 1200, 1800))
    assert pixel_counts == [1200 * 1800]


def test_guided_upsampling_is_exact_for_identity_model():
    assert np.array_equal(inject(torch.nn.Identity()).dehaze(LARGE_ARRAY), LARGE_ARRAY)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32, torch.float64, torch.float16])
def test_guided_upsampling_preserves_edges_and_detail(dtype):
    adapted = inject(NonUniformDehazer())
    noise = 0.004 * torch.randn(401, 602, generator=torch.Generator().manual_seed(0))
    max_value = 1 if dtype.is_floating_point else torch.iinfo(dtype).max
    image = ((make_hazy_batch(1, 401, 602)[0] + noise) * max_value).to(dtype)
    actual = adapted.dehaze(image, max_pixels=15_000)
    error = (actual.float() - adapted.dehaze(image).float()).abs() / max_value
    assert actual.dtype == dtype
    assert error.mean() < 1 / 255
    assert error.quantile(0.9999) < 5 / 255


@pytest.mark.parametrize("size", [(37, 53), (38, 1), (401, 602), (1280, 720), (3, 110_000)])
def test_strips_match_upsampling_of_whole_image(size):
    generator = torch.Generator().manual_seed(0)
    map_size = min(size[0], 37), min(size[1], 53)
    gain, bias = (torch.rand(1, channel_count, *map_size, generator=generator) - 0.5 for channel_count in (1, 3))
    coefficients = AffineCoefficients(gain, bias)
    image = torch.rand(3, *size, generator=generator)
    expected = apply_coefficients(image[None], coefficients)[0]
    torch.testing.assert_close(apply_coefficients_to_pixels(image, coefficients), expected, rtol=0, atol=1e-4)


def test_guided_upsampling_adds_no_chroma_noise():
    channel_gains = torch.nn.Conv2d(3, 3, 1, bias=False)
    channel_gains.weight.data = torch.diag(torch.tensor([1.2, 1.0, 0.8]))[..., None, None]
    checkerboard = 0.02 * (torch.arange(400)[:, None] + torch.arange(400)).remainder(2)
    image = (torch.linspace(0.3, 0.6, 400) + checkerboard).expand(3, -1, -1)
    output = inject(channel_gains).dehaze(image, max_pixels=10_000)
    assert (output[0] - output[2]).diff(dim=0).abs().max() < 0.1 / 255


@pytest.mark.parametrize("size", [(1, 9000), (9000, 1), (3, 5000)])
def test_dehaze_supports_extreme_aspect_ratios(size):
    image = torch.rand(3, *size)
    torch.testing.assert_close(inject(torch.nn.Identity()).dehaze(image, max_pixels=4096), image)


@pytest.mark.parametrize("max_pixels", [0, 2, -1, "many", math.nan])
def test_dehaze_rejects_invalid_max_pixels(adapted, max_pixels):
    with pytest.raises(ConfigurationError, match="max_pixels"):
        adapted.dehaze(make_pil_image(), max_pixels=max_pixels)


class SimulatedLatencyModel(torch.nn.Module):
    """Advances a fake clock. Channels-last is faster up to a height of 300, and slower above it."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.elapsed_seconds = 0.0
        self.layouts = []
        monkeypatch.setattr(time, "perf_counter", lambda: self.elapsed_seconds)

    def forward(self, x):
        self.layouts.append("contiguous" if x.is_contiguous() else "channels_last")
        self.elapsed_seconds += 2 if x.is_contiguous() else 3 if x.shape[2] > 300 else 1
        return x


def test_auto_precision_skips_benchmark_for_short_job(monkeypatch):
    model = SimulatedLatencyModel(monkeypatch)
    wrapper = AutotunedPrecisionWrapper(model, "auto")
    for _ in range(3):
        wrapper(torch.zeros(1, 3, 100, 100))
    assert model.layouts == ["contiguous"] * 3


def test_auto_precision_is_selected_per_input_size(monkeypatch):
    model = SimulatedLatencyModel(monkeypatch)
    wrapper = AutotunedPrecisionWrapper(model, "auto")
    wrapper.remaining_calls = 1000
    for size, expected_layout in {100: "channels_last", 400: "contiguous"}.items():
        for _ in range(3):
            wrapper(torch.zeros(1, 3, size, size))
        assert model.layouts[-1] == expected_layout
