"""The block and the losses against a literal transcription of the paper."""

import pytest
import torch
from helpers import make_hazy_batch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import literal
from drn_adapter import Recipe, inject
from drn_adapter.blocks.drn import DRNBlock
from drn_adapter.blocks.haze.block import HazeBlock
from drn_adapter.blocks.legacy.gate import GateBlock
from drn_adapter.blocks.legacy.tone import ToneBlock
from drn_adapter.methods import Batch, Networks, PaperMethod
from drn_adapter.methods.paper import losses

SIZES = st.integers(1, 12)


def copy_block_weights(reference, block):
    with torch.no_grad():
        torch.nn.init.dirac_(reference.conv.weight).add_(block.weight)
        reference.conv.bias.copy_(block.bias)


@given(channels=st.integers(1, 6), height=SIZES, width=SIZES, magnitude=st.sampled_from([1e-3, 1, 300]))
def test_block_starts_as_identity_and_matches_equations_2_to_4(channels, height, width, magnitude):
    torch.manual_seed(0)
    x = magnitude * (torch.randn(2, channels, height, width, dtype=torch.float64) + 1)
    block = DRNBlock(channels).double()
    reference = literal.LiteralBlock(channels).double()
    assert torch.equal(block(x), x)
    for weight in block.parameters():
        torch.nn.init.normal_(weight)
    copy_block_weights(reference, block)
    torch.testing.assert_close(block(x), reference(x))


@given(channels=st.integers(1, 6), height=SIZES, width=SIZES, channels_last=st.booleans())
def test_1x1_block_matches_3x3_block_with_center_weights(channels, height, width, channels_last):
    torch.manual_seed(0)
    x = torch.randn(2, channels, height, width, dtype=torch.float64) + 1
    block_1x1 = DRNBlock(channels, 1, scale=2, epsilon=0.01, gain=0.3).double()
    block_3x3 = DRNBlock(channels, 3, scale=2, epsilon=0.01, gain=0.3).double()
    with torch.no_grad():
        block_3x3.weight[..., 1:2, 1:2] = block_1x1.weight.normal_()
        block_3x3.bias.copy_(block_1x1.bias.normal_())
    actual = block_1x1(x.contiguous(memory_format=torch.channels_last) if channels_last else x)
    torch.testing.assert_close(actual, block_3x3(x))


def test_parameter_count_at_msbdn_widths_matches_paper():
    assert sum(weight.numel() for width in (32, 64, 128) for weight in DRNBlock(width).parameters()) == 580_832


@pytest.mark.parametrize("block_factory", [GateBlock, ToneBlock, HazeBlock.load_pretrained])
@given(height=st.integers(1, 70), width=st.integers(1, 70))
def test_output_block_starts_as_identity_and_preserves_gray_and_range(block_factory, height, width):
    torch.manual_seed(0)
    block = block_factory()
    x, hazy = torch.rand(2, 1, 1, height, width).expand(-1, -1, 3, -1, -1)
    assert torch.equal(block(3 * x - 1, hazy), 3 * x - 1)
    initialize = torch.nn.init.ones_ if isinstance(block, HazeBlock) else torch.nn.init.normal_
    initialize(block.weight)
    y = block(x, hazy)
    assert (y.amax(1) - y.amin(1)).max() < 1e-4
    assert 0 <= y.min() <= y.max() <= 1


def image_phase_loss(x, y):
    return losses.phase_loss(losses.compute_phase(x), losses.compute_phase(y))


# Each entry holds the implementation and its literal reference.
LOSSES = {
    "phase": (image_phase_loss, literal.phase_loss),
    "amplitude": (losses.amplitude_loss, literal.amplitude_loss),
    "amplitude, orthonormal": (
        lambda x, y: losses.amplitude_loss(x, y, "ortho"),
        lambda x, y: literal.amplitude_loss(x, y, "ortho"),
    ),
    "dark channel": (lambda x, y: losses.dark_channel_loss(x), lambda x, y: literal.dark_channel_loss(x)),
    "attenuation": (lambda x, y: losses.color_attenuation_loss(x), lambda x, y: literal.color_attenuation_loss(x)),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [(32, 32), (21, 34)])
def test_loss_and_gradient_match_equation(name, size):
    torch.manual_seed(0)
    x, y = 0.05 + 0.9 * torch.rand(2, 2, 3, *size, dtype=torch.float64)
    actual, expected = (loss(x.requires_grad_(), y) for loss in LOSSES[name])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("value", [0.0, 1e-6, 0.5, 1.0, -0.2])
def test_gradients_are_bounded_on_constant_images(name, value):
    for height, width in [(250, 250), (33, 17), (1, 1)]:
        x = torch.full((1, 3, height, width), value, requires_grad=True)
        LOSSES[name][0](x, make_hazy_batch(1, height, width)).backward()
        assert x.grad.abs().max() < (1e7 if value == 1e-6 else 100)


def test_total_loss_matches_literal_method(model):
    recipe = Recipe.named("paper")
    images = torch.rand(2, 3, 64, 64)
    adapted = inject(model, ["first", "mid"], recipe=recipe)
    reference = literal.LiteralMethod(model, adapted.io, adapted.layers, [8, 8])
    for block, reference_block in zip(adapted.blocks, reference.blocks, strict=True):
        torch.nn.init.normal_(block.weight, std=0.02)
        copy_block_weights(reference_block, block)
    method = PaperMethod(recipe)
    actual = method.loss(Networks(adapted), Batch(images, method.target(images)))
    torch.testing.assert_close(actual, reference(images), rtol=1e-3, atol=0)
