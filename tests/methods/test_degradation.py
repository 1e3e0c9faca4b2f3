"""The estimate of an image's noise and JPEG compression."""

import pytest
import torch
from helpers import load_sample_batch

from drn_adapter.data.simulation.camera import add_noise, compress_jpeg
from drn_adapter.methods.default.degradation import measure_degradation
from drn_adapter.ops.synthetic import add_haze

HAZY_IMAGES = add_haze(load_sample_batch(["astronaut", "coffee", "chelsea"], 256), 0.5, 0.75).split(1)


@pytest.mark.parametrize("std", [0.01, 0.02, 0.05])
def test_noise_level_is_recovered(std):
    torch.manual_seed(0)
    for image in HAZY_IMAGES:
        assert measure_degradation(add_noise(image, std)).noise_std == pytest.approx(std, rel=0.3)


@pytest.mark.parametrize("step", [0.04, 0.08])
def test_jpeg_step_is_recovered_within_factor_of_2(step):
    for image in HAZY_IMAGES:
        compressed = compress_jpeg(image, torch.full((1, 1, 1, 1), step))
        assert step / 2 < measure_degradation(compressed).jpeg_step < 2 * step


def test_clean_image_has_low_degradation():
    for image in HAZY_IMAGES:
        degradation = measure_degradation(image)
        assert degradation.noise_std < 0.005
        assert degradation.jpeg_step < 0.01


@pytest.mark.parametrize(("size", "value"), [(64, 0.0), (64, 0.5), (64, 1.0), (64, torch.nan), (1, 0.5)])
def test_constant_image_has_no_degradation(size, value):
    assert measure_degradation(torch.full((1, 3, size, size), value)) == (0, 0)
