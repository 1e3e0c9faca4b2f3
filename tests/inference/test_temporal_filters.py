"""A stream neither flickers nor lags."""

import pytest
import torch
from helpers import load_sample_batch, make_hazy_batch, perturb_block_weights
from streams import GlobalContrastStretch, ScaleDependentGain, compute_psnr

from drn_adapter import inject
from drn_adapter.inference.motion import estimate_shift, shift_maps
from drn_adapter.inference.surrogate import pool_cells
from drn_adapter.ops.synthetic import add_haze


@pytest.fixture(scope="module")
def moving_object_outputs():
    """The outputs of `stream` and of `dehaze` while a white square crosses rows 60 to 90 of a static scene."""
    adapted = perturb_block_weights(inject(GlobalContrastStretch()))
    frames = make_hazy_batch(1, 96, 192).repeat(50, 1, 1, 1)
    for index in range(1, 40):
        frames[index, :, 60:90, 4 * index : 4 * index + 30] = 1
    return {"stream": adapted.stream()(frames), "dehaze": adapted.dehaze(frames)}


def test_stream_keeps_static_region_stable(moving_object_outputs):
    assert moving_object_outputs["dehaze"][:, :, :36].diff(dim=0).abs().max() > 5 / 255
    assert moving_object_outputs["stream"][:, :, :36].diff(dim=0).abs().max() < 0.1 / 255


def test_stream_has_no_ghosting(moving_object_outputs):
    outputs = moving_object_outputs["stream"]
    assert (outputs[35] - outputs[0])[..., :130].abs().max() < 1.5 / 255
    assert (outputs[-1] - outputs[0]).abs().max() < 1.5 / 255


def test_stream_damps_exposure_flicker():
    frames = make_hazy_batch(1).repeat(30, 1, 1, 1)
    frames[::2] += 1 / 255
    outputs = inject(GlobalContrastStretch()).stream()(frames)
    assert outputs.mean((1, 2, 3)).diff().abs().mean() < 0.5 / 255


def test_exposure_flicker_does_not_brighten_black_bars():
    frames = make_hazy_batch(1).repeat(4, 1, 1, 1)
    frames[::2] += 4 / 255
    frames[..., :20] = 0
    assert inject(ScaleDependentGain()).stream()(frames)[..., :16].max() < 0.2 / 255


def test_steady_brightness_change_does_not_lag():
    frames = make_hazy_batch(1) + torch.linspace(0, 0.06, 40).view(-1, 1, 1, 1)
    adapted = inject(ScaleDependentGain())
    assert (adapted.stream()(frames)[-1] - adapted.dehaze(frames[-1])).abs().mean() < 0.2 / 255


def test_estimator_maps_follow_pan_under_featureless_sky():
    adapted = inject(torch.nn.Identity())
    adapted.output_block.weight.data.fill_(1)
    photo = add_haze(load_sample_batch(["rocket"], 256), 0.4, 0.75)[0]
    frames = torch.stack([photo[:, 64:192, left : left + 128] for left in range(30)])
    assert compute_psnr(adapted.stream()(frames), adapted.dehaze(frames)) > 36.3


@pytest.mark.parametrize(("top", "left"), [(0, 3), (2, 0), (-2, 1), (1, -3)])
def test_shift_of_pan_maps_previous_frame_to_next(top, left):
    photo = load_sample_batch(["astronaut"], 256)
    previous_cells = pool_cells(photo[..., 64:192, 64:192])
    cells = pool_cells(photo[..., 64 + top : 192 + top, 64 + left : 192 + left])
    shift = estimate_shift(previous_cells, cells)
    assert shift.tolist() == pytest.approx([top / 4, left / 4], abs=0.12)
    assert (shift_maps(previous_cells, shift) - cells).abs().mean() < 0.5 * (previous_cells - cells).abs().mean()


@pytest.mark.parametrize("noise_level", [0, 0.01, 0.03])
def test_object_that_crosses_static_scene_is_no_camera_motion(noise_level):
    frames = make_hazy_batch(1, 96, 192).repeat(30, 1, 1, 1)
    for index, frame in enumerate(frames):
        frame[:, 50:90, 4 * index : 4 * index + 50] = 1
    cells = pool_cells(frames + noise_level * torch.randn(frames.shape, generator=torch.Generator().manual_seed(0)))
    shifts = torch.stack(list(map(estimate_shift, cells[:-1, None], cells[1:, None])))
    assert shifts.abs().max() < 0.01


@pytest.mark.parametrize("amplitude", [0, 0.5])
def test_shift_is_bounded_where_gradients_have_one_direction_or_none(amplitude):
    diagonals = (torch.arange(32)[:, None] + torch.arange(32)).expand(1, 3, 32, 32)
    previous_cells, cells = (0.5 + amplitude * (0.7 * (diagonals + offset)).sin() for offset in (0, 0.5))
    assert estimate_shift(previous_cells, cells).abs().max() < 0.6
