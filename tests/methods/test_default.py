"""The behavior of the default method. The margins hold for any well-trained set of shipped weights."""

import models
import numpy as np
import pytest
import torch
from helpers import compute_mse, load_sample_batch, make_hazy_batch, train_adapter
from torch import nn
from torch.nn import functional as F

from drn_adapter import ModelIO, built_in_dehazer, find_layers, inject, load_adapter
from drn_adapter.blocks.haze import block as haze_block
from drn_adapter.ops.synthetic import add_haze

TRANSMISSION = 0.4
AIRLIGHT = 0.75
TRAIN_CLEAR = load_sample_batch(["astronaut", "camera", "immunohistochemistry", "rocket"])
TEST_CLEAR = load_sample_batch(["coffee", "chelsea"])
TRAIN_HAZY = add_haze(TRAIN_CLEAR, TRANSMISSION, AIRLIGHT)
TEST_HAZY = add_haze(TEST_CLEAR, TRANSMISSION, AIRLIGHT)


def make_color(red, green, blue):
    return torch.tensor([red, green, blue])[:, None, None]


def compute_blueness(images):
    return (images[:, 2] - images[:, 0]).mean().item()


def count_parameters(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


@pytest.fixture(scope="module")
def weak_model():
    return models.build_seeded(models.Plain).requires_grad_(False)


@pytest.fixture(scope="module")
def trained(weak_model, tmp_path_factory):
    """`weak_model` adapted to dense haze, and saved."""
    path = tmp_path_factory.mktemp("default") / "a.safetensors"
    return train_adapter(weak_model, [TRAIN_HAZY], steps=30, save_to=path)


def test_adapter_removes_haze_from_unseen_images(weak_model, trained):
    assert compute_mse(trained(TEST_HAZY), TEST_CLEAR) < compute_mse(weak_model(TEST_HAZY), TEST_CLEAR) / 2


def test_adapter_preserves_haze_free_images(weak_model, trained):
    assert compute_mse(trained(TEST_CLEAR), TEST_CLEAR) < compute_mse(weak_model(TEST_CLEAR), TEST_CLEAR)


class OracleDehazer(nn.Module):
    def forward(self, x):
        return (x - AIRLIGHT * (1 - TRANSMISSION)) / TRANSMISSION


def test_accurate_model_is_trusted(trained):
    adapted = train_adapter(OracleDehazer(), [TRAIN_HAZY], steps=12)
    assert compute_mse(adapted(TEST_HAZY), TEST_CLEAR) < compute_mse(trained(TEST_HAZY), TEST_CLEAR) / 4


def test_model_that_returns_its_input_is_not_trusted():
    adapted = train_adapter(nn.Identity(), [TRAIN_HAZY])
    assert compute_mse(adapted(TEST_HAZY), TEST_CLEAR) < compute_mse(TEST_HAZY, TEST_CLEAR) / 4


def test_haze_behind_haze_free_foreground_is_removed(trained):
    images = TEST_HAZY.clone()
    images[..., :40] = 0.6 * TRAIN_CLEAR[:2, ..., :40]
    expected = TEST_CLEAR[..., 56:]
    assert compute_mse(trained(images)[..., 56:], expected) < compute_mse(images[..., 56:], expected) / 2


def test_sky_keeps_brightness_and_hue(trained):
    images = TEST_HAZY.clone()
    images[..., :60, :] = make_color(0.8, 0.82, 0.86)
    for red, green, blue in trained(images)[..., :40, :].mean((2, 3)):
        assert green > 0.85 * 0.82
        assert red - 0.01 < green < blue + 0.01
        assert blue - red < 2.5 * (0.86 - 0.8)


def test_blue_sky_stays_blue_and_does_not_tint_ground(trained):
    gray_sky_images = TEST_HAZY.clone()
    gray_sky_images[..., :54, :] = AIRLIGHT
    images = gray_sky_images.clone()
    images[..., :54, :] += make_color(-1, -0.4, 0.3) * torch.linspace(0.35, 0.1, 54)[:, None]
    output = trained(images)
    assert compute_blueness(output[..., :40, :]) > 0.6 * compute_blueness(images[..., :40, :])
    expected = compute_blueness(trained(gray_sky_images)[..., 80:, :])
    assert compute_blueness(output[..., 80:, :]) == pytest.approx(expected, abs=0.08)


def test_blue_scene_does_not_turn_green_or_orange(trained):
    images = TEST_HAZY.mean(1, keepdim=True) * make_color(0.5, 0.65, 0.85)
    red, green, blue = F.avg_pool2d(trained(images), 16).unbind(1)
    assert (blue - torch.maximum(red, green)).min() > -0.02


def test_gray_image_stays_gray():
    adapted = train_adapter(nn.Identity(), [TRAIN_HAZY])
    images = TEST_HAZY.mean(1, keepdim=True).expand_as(TEST_HAZY)
    output = adapted(images)
    assert (output - images).abs().mean() > 0.02
    assert (output.amax(1) - output.amin(1)).max() < 1 / 255


@pytest.mark.parametrize("overlay", ["bars", "caption", "black strip", "white box"])
def test_overlay_does_not_change_rest_of_image(trained, overlay):
    bar_height = 20 if overlay == "bars" else 0
    images = F.pad(TEST_HAZY, (0, 0, bar_height, bar_height))
    if overlay == "caption":
        images[..., -9:, :] = torch.arange(128) % 5 == 0
    if overlay == "black strip":
        images[..., -9:, :] = 0
    if overlay == "white box":
        images[..., -32:, :32] = 1
    difference = trained(images)[..., bar_height:, :][..., 8:80, :] - trained(TEST_HAZY)[..., 8:80, :]
    assert difference.abs().mean() < 6 / 255


def test_wide_padding_on_one_side_does_not_change_image(trained):
    padded_output = trained(F.pad(TEST_HAZY, (0, 0, 0, 48)))
    assert (padded_output[..., :120, :] - trained(TEST_HAZY)[..., :120, :]).abs().mean() < 1 / 255


def test_letterbox_bars_stay_black(trained):
    assert trained(F.pad(TEST_HAZY, (0, 0, 16, 16)))[..., :14, :].max() <= 1 / 255


def test_saturated_area_of_lamp_does_not_grow(trained):
    offsets = torch.arange(128.0) - 60
    lamp = 1.2 * (-torch.hypot(offsets[:, None], offsets) / 24).exp()
    images = (0.4 * TEST_HAZY + lamp).clamp(0, 1)
    assert (trained(images) > 0.98).sum() <= 1.25 * (images > 0.98).sum()


class OverexposingModel(nn.Module):
    def forward(self, x):
        return 1.5 * x - 0.15


def test_highlights_clipped_by_model_are_recovered():
    adapted = train_adapter(OverexposingModel(), [TRAIN_HAZY], io=ModelIO(), steps=12)
    images = TEST_HAZY.clone()
    images[..., 96:104, 20:28] = 0.9
    assert adapted(images).max() < 1 < OverexposingModel()(images).max()


def add_gaussian_noise(images, seed):
    return images + 0.03 * torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))


def test_noisy_training_images_reduce_output_noise(weak_model, trained):
    def measure_noise(adapted):
        return (adapted(add_gaussian_noise(TEST_HAZY, seed=1)) - adapted(TEST_HAZY)).diff().std()

    denoising = train_adapter(weak_model, [add_gaussian_noise(TRAIN_HAZY, seed=0)], steps=30)
    assert measure_noise(denoising) < 0.9 * measure_noise(trained)


def test_injected_adapter_is_identity(weak_model):
    images = torch.cat([TEST_HAZY, TEST_CLEAR])
    assert torch.equal(inject(weak_model)(images), weak_model(images))


def test_strength_zero_gives_base_output(weak_model, trained):
    images = torch.cat([TEST_HAZY, TEST_CLEAR])
    assert torch.equal(load_adapter(weak_model, trained.path, strength=0)(images), weak_model(images))


def test_saved_adapter_does_not_depend_on_shipped_weights(weak_model, trained, monkeypatch, tmp_path):
    monkeypatch.setattr(haze_block, "WEIGHTS_DIRECTORY", tmp_path / "absent")
    assert torch.equal(load_adapter(weak_model, trained.path)(TEST_HAZY), trained(TEST_HAZY))
    with pytest.raises(FileNotFoundError):
        inject(weak_model)


def test_adapter_file_is_under_1_megabyte():
    adapted = train_adapter(built_in_dehazer(), [TRAIN_HAZY[:1]], save_to="a.safetensors")
    assert len(adapted.layers) == 3
    assert adapted.path.stat().st_size < 1_000_000


@pytest.mark.parametrize(
    ("layers", "expected"),
    [(None, ["first", "mid", "@output"]), (["mid"], ["mid", "@output"]), (["@output"], ["@output"])],
)
def test_output_block_follows_selected_layers(model, layers, expected):
    assert inject(model, layers).layers == expected


@pytest.mark.parametrize("width", [8, 100, 200])
def test_drn_blocks_stay_within_parameter_budget(width):
    model = models.Plain(width)
    drn_blocks = [block for block in inject(model).blocks if not block.is_output_block]
    assert count_parameters(*drn_blocks) <= max(16_000, count_parameters(model) / 10)


class NumpyPostprocessing(models.Plain):
    def forward(self, x):
        return torch.from_numpy(np.clip(super().forward(x).numpy(), 0, 1))


class OverwritesSavedTensor(models.Plain):
    def forward_features(self, x):
        return self.mid(x).sigmoid().mul_(2)


@pytest.mark.parametrize("factory", [NumpyPostprocessing, OverwritesSavedTensor])
def test_model_without_backward_pass_gets_only_output_block(factory):
    model = models.build_seeded(factory).requires_grad_(False)
    adapted = train_adapter(model, [TRAIN_HAZY], steps=3)
    assert adapted.layers == [layer.name for layer in find_layers(model)] == ["@output"]
    assert compute_mse(adapted(TEST_HAZY), TEST_CLEAR) < compute_mse(model(TEST_HAZY), TEST_CLEAR)


def test_output_block_reads_input_before_model_mutates_it(model):
    expected = train_adapter(model, [make_hazy_batch()], ["@output"])
    actual = train_adapter(models.build_seeded(models.MutatesInput), [make_hazy_batch()], ["@output"])
    torch.testing.assert_close(actual(make_hazy_batch()), expected(make_hazy_batch()), atol=5e-3, rtol=0)
