"""The haze simulator."""

import io

import pytest
import torch
from helpers import compute_mse, load_sample_batch
from PIL import Image

from drn_adapter.data.simulation import simulate_haze
from drn_adapter.data.simulation.camera import add_noise, add_overlay, compress_jpeg
from drn_adapter.data.simulation.parameters import ParameterSampler
from drn_adapter.media.image import pil_to_tensor, tensor_to_pil

IMAGE_NAMES = ["astronaut", "coffee", "chelsea", "rocket"]
HAZE_TYPES = ["clear", "plain", "fog", "even_smoke", "uneven_smoke"]
IMAGE_COUNT = 256
SIZE = 32
CPU = torch.device("cpu")


def make_sources(count):
    """Return `count` x 5 x 64 x 64 uint8 sources, whose depth increases towards a sky in the top rows."""
    images = load_sample_batch(IMAGE_NAMES, 64).repeat(count // len(IMAGE_NAMES), 1, 1, 1)
    depth = torch.linspace(1, 0, 64)[:, None].expand(count, 1, 64, 64)
    return (255 * torch.cat([images, depth, depth > 0.9], 1)).round().byte()


def simulate_seeded(count, seed=0, domain_size=1):
    torch.manual_seed(seed)
    return simulate_haze(make_sources(count), SIZE, domain_size)


def compute_domain_correlation(values, domain_size):
    """Return the correlation between the first two values of each domain."""
    return torch.corrcoef(values.view(-1, domain_size)[:, :2].T)[0, 1].item()


@pytest.fixture(scope="module")
def batch():
    return simulate_seeded(IMAGE_COUNT)


def test_seed_determines_batch():
    expected = simulate_seeded(8)
    torch.testing.assert_close(simulate_seeded(8), expected, atol=0, rtol=0)
    assert not torch.equal(simulate_seeded(8, seed=1).hazy, expected.hazy)


@pytest.mark.parametrize(("name", "channels"), [("hazy", 3), ("target", 3), ("transmission", 1)])
def test_images_have_documented_shape_and_range(batch, name, channels):
    images = getattr(batch, name)
    assert images.shape == (IMAGE_COUNT, channels, SIZE, SIZE)
    assert images.dtype == torch.float32
    assert 0 <= images.min() < images.max() <= 1


def test_hazy_images_are_quantized_to_8_bits(batch):
    assert torch.equal(batch.hazy, (255 * batch.hazy).round() / 255)


@pytest.mark.parametrize("name", [*HAZE_TYPES, "night"])
def test_haze_type_occurs(batch, name):
    assert 0 < getattr(batch.types, name).sum() < IMAGE_COUNT


def test_each_image_has_exactly_one_haze_type(batch):
    assert (sum(getattr(batch.types, name).int() for name in HAZE_TYPES) == 1).all()


def test_haze_free_image_equals_target(batch):
    is_clear = batch.types.clear.flatten()
    assert (batch.transmission[is_clear] == 1).all()
    torch.testing.assert_close(batch.hazy[is_clear], batch.target[is_clear], atol=1 / 255, rtol=0)


def test_fog_can_have_haze_free_foreground_in_front_of_sky():
    torch.manual_seed(0)
    sources = make_sources(IMAGE_COUNT)
    sources[:, 3:] = 255
    batch = simulate_haze(sources, SIZE)
    assert (batch.transmission[batch.types.fog.flatten(), :, :4] == 1).float().mean() > 0.01


@pytest.mark.parametrize("name", HAZE_TYPES[1:])
def test_haze_reduces_contrast(batch, name):
    has_type = getattr(batch.types, name).flatten()
    hazy_contrast = batch.hazy[has_type].mean(1).diff().abs().mean((1, 2))
    target_contrast = batch.target[has_type].mean(1).diff().abs().mean((1, 2))
    assert (hazy_contrast / target_contrast).quantile(0.75) < 0.9


def test_haze_density_is_correlated_within_domain():
    density = simulate_seeded(IMAGE_COUNT, domain_size=2).transmission.mean((1, 2, 3))
    assert compute_domain_correlation(density, 2) > 0.3


@pytest.mark.parametrize(("domain_size", "is_correlated"), [(1, False), (4, True)])
def test_parameters_are_correlated_only_within_domain(domain_size, is_correlated):
    torch.manual_seed(0)
    rng = ParameterSampler(4000, domain_size, CPU)
    correlation = compute_domain_correlation(rng.uniform(), 4)
    assert correlation > 0.5 if is_correlated else abs(correlation) < 0.1
    assert abs(compute_domain_correlation(rng.independent_uniform(), 4)) < 0.1


def test_correlation_preserves_marginal_distribution():
    torch.manual_seed(0)
    values = ParameterSampler(8000, 4, CPU).uniform(2, 6)
    quantiles = torch.linspace(0, 1, 5)
    torch.testing.assert_close(values.quantile(quantiles), 2 + 4 * quantiles, atol=0.15, rtol=0)


def test_simulation_never_reads_tensor_values_on_host():
    # A meta tensor has no values, so a read that would synchronize with a GPU raises an error.
    hazy = simulate_haze(make_sources(4).to("meta"), SIZE, 2).hazy
    assert add_overlay(hazy)[0].is_meta


def test_noise_has_requested_std():
    torch.manual_seed(0)
    noise = add_noise(torch.zeros(1, 3, 128, 128), 0.02)
    assert noise.std((0, 2, 3)).tolist() == pytest.approx([0.02] * 3, rel=0.05)


@pytest.mark.parametrize(("quality", "step"), [(25, 0.12), (50, 0.06), (80, 0.024)])
@pytest.mark.parametrize("name", ["astronaut", "chelsea"])
def test_jpeg_error_is_close_to_pillow(name, quality, step):
    image = load_sample_batch([name], 256)
    buffer = io.BytesIO()
    tensor_to_pil(image[0]).save(buffer, "JPEG", quality=quality)
    expected = compute_mse(pil_to_tensor(Image.open(buffer))[None] / 255, image)
    actual = compute_mse(compress_jpeg(image, torch.full((1, 1, 1, 1), step)), image)
    assert expected / 2 < actual < 2 * expected


def test_jpeg_step_applies_per_image_and_zero_is_lossless():
    images = load_sample_batch(["coffee", "coffee"], 64)
    errors = (compress_jpeg(images, torch.tensor([0, 0.06]).view(2, 1, 1, 1)) - images).abs().amax((1, 2, 3))
    assert errors[0] < 1 / 255 < errors[1]


@pytest.fixture(scope="module")
def overlay():
    """Gray images under an overlay, and the overlay's mask at their shape."""
    torch.manual_seed(0)
    images, mask = add_overlay(torch.full((64, 3, 64, 64), 0.5))
    return images, mask.expand_as(images)


def test_overlay_is_black_or_white_and_changes_only_masked_pixels(overlay):
    images, mask = overlay
    assert images[mask].unique().tolist() == [0, 1]
    assert (images[~mask] == 0.5).all()


def test_overlay_covers_small_part_of_each_image(overlay):
    fractions = overlay[1].float().mean((1, 2, 3))
    assert 0 < fractions.min() < fractions.max() < 0.3
