import copy
import os
import sys
import threading
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from device_modes import HostReadRecorder, HostTensorRecorder
from helpers import make_hazy_batch, make_pil_image
from streams import GlobalContrastStretch, compute_local_contrast, compute_psnr, make_pan

from drn_adapter import ModelError, inject
from drn_adapter.inference.dehaze import PROBE_PIXELS
from drn_adapter.inference.frame_renderer import FrameRenderer
from drn_adapter.inference.guided_upsampling import apply_coefficients_to_pixels
from drn_adapter.inference.surrogate import Surrogate, pool_cells
from drn_adapter.ops.resizing import downsample_pixels


class GatedModel(torch.nn.Module):
    """The identity on the main thread. On another, it waits for `gate`, and then raises `error` or halves its input."""

    gate = threading.Event()
    error = None

    def forward(self, x):
        if threading.current_thread() is threading.main_thread():
            return x
        assert self.gate.wait(30)
        if self.error:
            raise self.error
        return x / 2


def test_stream_matches_dehaze_during_pan(adapted):
    panning_frames = make_pan()
    outputs = torch.stack(list(map(adapted.stream(), panning_frames)))
    assert compute_psnr(outputs, adapted.dehaze(panning_frames)) > 32


def test_downsampled_stream_keeps_local_contrast():
    adapted = inject(torch.nn.Identity())
    adapted.output_block.weight.data.fill_(1)
    frame = make_hazy_batch(1, 360, 640)
    expected = compute_local_contrast(adapted.dehaze(frame))
    assert expected > 1.2 * compute_local_contrast(frame)
    assert compute_local_contrast(adapted.stream()(frame)) == pytest.approx(expected, rel=0.1)


def test_stream_ignores_autocast(adapted):
    frames = make_hazy_batch(1, 200, 320).repeat(3, 1, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        actual = adapted.stream()(frames)
    assert torch.equal(actual, adapted.stream()(frames))


def test_stream_follows_change_of_strength(adapted):
    stream = adapted.stream()
    frame = make_hazy_batch(1)[0]
    stream(frame)
    adapted.strength = 0
    assert torch.equal(stream(frame), adapted.stream()(frame))


@pytest.fixture
def blocked_stream(monkeypatch):
    """A realtime stream that has just returned the first frame of its second shot, whose keyframe is blocked."""
    adapted = inject(GatedModel())
    monkeypatch.setattr(GatedModel, "gate", threading.Event())
    stream = adapted.stream(realtime=True)
    stream(make_hazy_batch(1, seed=3)[0])
    stream(make_hazy_batch(1)[0])
    yield stream
    GatedModel.gate.set()


def test_realtime_stream_does_not_wait_for_model(blocked_stream):
    frame = make_hazy_batch(1)[0]
    assert torch.equal(blocked_stream(frame), frame)
    assert not blocked_stream.pending.done()


def test_realtime_stream_adopts_background_result(blocked_stream):
    GatedModel.gate.set()
    wait([blocked_stream.pending])
    frames = make_hazy_batch(1).repeat(50, 1, 1, 1)
    assert compute_psnr(blocked_stream(frames)[-1], frames[-1] / 2) > 40


def test_realtime_stream_raises_background_error(blocked_stream, monkeypatch):
    monkeypatch.setattr(GatedModel, "error", RuntimeError("invalid shape"))
    GatedModel.gate.set()
    wait([blocked_stream.pending])
    with pytest.raises(ModelError, match="invalid shape"):
        blocked_stream(make_hazy_batch(1)[0])


def test_realtime_stream_retries_failed_keyframe(blocked_stream, monkeypatch):
    frame = make_hazy_batch(1)[0]
    monkeypatch.setattr(GatedModel, "error", RuntimeError("invalid shape"))
    GatedModel.gate.set()
    wait([blocked_stream.pending])
    with pytest.raises(ModelError):
        blocked_stream(frame)
    GatedModel.error = None
    blocked_stream(frame)
    wait([blocked_stream.pending])
    assert compute_psnr(blocked_stream(frame.repeat(50, 1, 1, 1))[-1], frame / 2) > 40


def test_realtime_stream_replaces_pending_keyframe_at_cut(blocked_stream):
    frame = make_hazy_batch(1, seed=3)[0] / 2
    blocked_stream(frame)
    GatedModel.gate.set()
    assert compute_psnr(blocked_stream.pending.result().surrogate.cells, pool_cells(frame[None])) > 60


@pytest.mark.skipif(sys.platform != "linux", reason="niceness is per thread only on Linux")
def test_realtime_stream_lowers_priority_of_background_thread_only():
    adapted = inject(GlobalContrastStretch())
    stream = adapted.stream(realtime=True)
    first_frame, second_frame = make_hazy_batch(2)
    caller_niceness = os.nice(0)
    stream(first_frame)
    niceness_values = []
    adapted.base.register_forward_pre_hook(lambda *_: niceness_values.append(os.nice(0)))
    stream(second_frame / 2)
    stream.pending.result()
    assert set(niceness_values) == {min(caller_niceness + 10, 19)}
    assert os.nice(0) == caller_niceness


def test_renderer_runs_on_meta_device(adapted):
    stream = adapted.stream()
    frame = (255 * make_hazy_batch(1, 200, 320)[0]).byte()
    stream(frame)
    keyframe = stream.renderer.keyframe
    surrogate = Surrogate(*(tensor.to("meta") for tensor in keyframe.surrogate))
    keyframe = keyframe._replace(
        surrogate=surrogate, trust=keyframe.trust.to("meta"), trust_offset=keyframe.trust_offset.to("meta")
    )
    adapted = copy.deepcopy(adapted).to("meta")
    frame = frame.to("meta")
    renderer = FrameRenderer(adapted, adapted.output_block, keyframe)
    with HostTensorRecorder() as recorder:
        hazy = downsample_pixels(frame, PROBE_PIXELS)
        outputs = [apply_coefficients_to_pixels(frame, renderer(hazy)) for _ in range(3)]
    assert not recorder.operators
    assert all(output.shape == frame.shape and output.dtype == torch.uint8 for output in outputs)


def test_stream_reads_host_once_between_keyframes(adapted):
    stream = adapted.stream()
    frame = (255 * make_hazy_batch(1)[0]).byte()
    stream(frame)
    with HostReadRecorder() as recorder:
        stream.submit_frame(frame)
    assert recorder.names == ["tolist"]


@pytest.mark.parametrize("level", [0.06, 0.5, 0.83])
def test_surrogate_of_flat_frame_extrapolates_without_large_errors(level):
    keyframe = torch.full((1, 3, 360, 640), level)
    frame = make_hazy_batch(1)
    surrogate = Surrogate.fit(keyframe, keyframe / 2 + 0.1)
    assert (surrogate.predict(frame, pool_cells(frame)) - frame).abs().max() < 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_stream_supports_float_dtype_of_model_and_frames(adapted, dtype):
    frames = make_hazy_batch(1, 160, 260).repeat(2, 1, 1, 1)
    expected = adapted.stream()(frames)
    torch.testing.assert_close(adapted.to(dtype).stream()(frames.to(dtype)), expected.to(dtype), atol=0.02, rtol=0)


def test_streams_of_one_model_are_independent(adapted):
    stream = adapted.stream()
    frame = make_hazy_batch(1)[0]
    expected = stream(frame)
    adapted.stream()(make_hazy_batch(1, seed=3)[0])
    assert torch.equal(stream(frame), expected)


def test_stream_preserves_input_type():
    stream = inject(torch.nn.Identity()).stream()
    image = make_pil_image()
    for frame in (np.array(image), np.array(image, np.uint16) * 257, image):
        output = stream(frame)
        assert isinstance(output, type(frame))
        np.testing.assert_array_equal(np.asarray(output), np.asarray(frame), strict=True)
