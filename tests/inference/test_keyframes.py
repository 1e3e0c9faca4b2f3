"""On which frames of a stream the base model runs, and at which size."""

import math

import pytest
import torch
from helpers import make_hazy_batch
from streams import (
    GlobalContrastStretch,
    ScaleDependentGain,
    add_pillarbox,
    compute_psnr,
    make_pan,
    record_input_widths,
)

from drn_adapter import inject

BRIGHTNESS_FEATURE = 13  # Of the trust network: 2 * log(brightness + 0.02) + 1.


class MinMaxNormalization(torch.nn.Module):
    """Returns NaN for a constant image."""

    def forward(self, x):
        return (x - x.amin()) / (x.amax() - x.amin())


class CostlyModel(ScaleDependentGain):
    """Costs 206 * `width` per pixel, in a convolution that does not affect its result."""

    def __init__(self, width):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, width, 1)

    def forward(self, x):
        self.convolution(x)
        return super().forward(x)


@pytest.fixture
def small_budget(monkeypatch):
    """A budget that a small model exceeds."""
    monkeypatch.setattr("drn_adapter.inference.video_stream.BUDGET_PER_FRAME", 3.5e6)
    monkeypatch.setattr("drn_adapter.inference.video_stream.MAX_CALL_COST", 3e8)


def count_keyframes(frames, width, max_pixels=None):
    adapted = inject(CostlyModel(width))
    widths = record_input_widths(adapted)
    adapted.stream(max_pixels)(frames)
    return widths.count(frames.shape[3])


def test_stream_runs_model_on_few_frames_of_pan(adapted):
    widths = record_input_widths(adapted)
    adapted.stream()(make_pan())
    assert 1 <= len(widths) <= 3


def test_stream_runs_model_once_on_static_scene(adapted):
    widths = record_input_widths(adapted)
    adapted.stream()(make_hazy_batch(1).repeat(40, 1, 1, 1))
    assert len(widths) == 1


@pytest.mark.parametrize(
    ("model", "max_pixels", "expected_width"),
    [(GlobalContrastStretch(), None, 256), (ScaleDependentGain(), None, 640), (ScaleDependentGain(), 320 * 180, 320)],
)
def test_keyframe_resolution_rises_only_where_it_changes_result(model, max_pixels, expected_width):
    adapted = inject(model)
    widths = record_input_widths(adapted)
    adapted.stream(max_pixels)(make_hazy_batch(1, 360, 640))
    assert max(widths) == expected_width


@pytest.mark.parametrize(("offset_step", "expected_width"), [(0.005, 256), (0.015, 443), (0.04, 1280)])
def test_larger_keyframe_needs_larger_change_of_result(offset_step, expected_width):
    class ScaleDependentOffset(torch.nn.Module):
        def forward(self, x):
            return x - offset_step * math.log2(x.shape[3] / 256)

    adapted = inject(ScaleDependentOffset())
    widths = record_input_widths(adapted)
    adapted.stream()(make_hazy_batch(1, 720, 1280))
    assert max(widths) == expected_width


@pytest.mark.parametrize(("slope", "expected_keyframe_count"), [(-25, 1), (25, 2)])
def test_stream_tracks_trust_and_takes_keyframe_only_when_it_rises(slope, expected_keyframe_count):
    adapted = inject(GlobalContrastStretch())
    adapted.output_block.weight.data.fill_(1)
    scene = make_hazy_batch(1)
    # The trust moves across most of [0, 1] while the scene brightens by 0.02.
    head = adapted.output_block.trust.image_head
    head.weight.data.zero_()[:, BRIGHTNESS_FEATURE] = slope
    head.bias.data.fill_(-slope * (2 * (scene.mean() + 0.03).log() + 1))
    frames = scene + torch.linspace(0, 0.08, 40).clamp_max(0.02).view(-1, 1, 1, 1)
    expected = adapted.dehaze(frames[-1])
    widths = record_input_widths(adapted)
    outputs = adapted.stream()(frames)
    assert len(widths) == expected_keyframe_count
    assert compute_psnr(outputs[0] + 0.02, expected) < 30
    assert compute_psnr(outputs[-1], expected) > 34


def test_stream_tracks_gradual_haze_increase():
    adapted = inject(GlobalContrastStretch())
    scene = make_hazy_batch(1)[0]
    frames = torch.stack([scene.lerp(torch.tensor(0.9), min(index / 200, 0.5)) for index in range(140)])
    assert compute_psnr(adapted.stream()(frames)[-1], adapted.dehaze(frames[-1])) > 40


@pytest.mark.parametrize(("height", "width", "seed"), [(64, 64, 3), (50, 70, 0), (1, 1, 0)])
def test_stream_resets_at_scene_cut_or_size_change(adapted, height, width, seed):
    stream = adapted.stream()
    stream(make_hazy_batch(1)[0])
    frame = make_hazy_batch(1, height, width, seed)[0]
    assert torch.equal(stream(frame), adapted.stream()(frame))


def test_stream_resets_at_scene_cut_between_black_bars(adapted):
    frames = add_pillarbox(torch.cat([make_hazy_batch(1), make_hazy_batch(1, seed=3)]))
    assert torch.equal(adapted.stream()(frames)[1], adapted.stream()(frames[1]))


def test_stream_tracks_gradual_haze_increase_between_black_bars():
    adapted = inject(GlobalContrastStretch())
    scene = make_hazy_batch(1, 32, 32)[0]
    frames = add_pillarbox(torch.stack([scene.lerp(torch.tensor(0.9), index / 200) for index in range(100)]))
    widths = record_input_widths(adapted)
    adapted.stream()(frames)
    assert len(widths) >= 3


def test_stream_passes_through_constant_frame_on_which_model_fails():
    adapted = inject(MinMaxNormalization())
    frames = torch.cat([torch.zeros(1, 3, 64, 64), make_hazy_batch(1)])
    outputs = adapted.stream()(frames)
    assert torch.equal(outputs[0], frames[0])
    assert compute_psnr(outputs[1], adapted.dehaze(frames[1])) > 40


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize(
    ("width", "max_pixels", "expected_width"), [(1, None, 640), (10, None, 443), (20, None, 256), (20, 10**6, 640)]
)
def test_budget_limits_keyframe_size_unless_max_pixels_is_given(width, max_pixels, expected_width):
    adapted = inject(CostlyModel(width))
    widths = record_input_widths(adapted)
    adapted.stream(max_pixels)(make_hazy_batch(1, 360, 640))
    assert max(widths) == expected_width


@pytest.mark.usefixtures("small_budget")
def test_budget_delays_keyframes_unless_max_pixels_is_given():
    frames = make_hazy_batch(1) + torch.linspace(0, 0.05, 50).view(-1, 1, 1, 1)
    assert count_keyframes(frames, width=1) == count_keyframes(frames, width=250, max_pixels=10**6) == 2
    assert count_keyframes(frames, width=250) == 1


@pytest.mark.usefixtures("small_budget")
def test_fade_overrides_budget():
    frames = make_hazy_batch(1) * torch.linspace(0.3, 1, 50).view(-1, 1, 1, 1)
    assert count_keyframes(frames, width=250) >= 3


def test_stream_runs_compiled_base_model():
    frames = make_hazy_batch(2)
    expected = inject(CostlyModel(2)).stream()(frames)
    adapted = inject(CostlyModel(2))
    adapted.base.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(adapted.stream()(frames), expected)
