"""Training, inference, export and commands on CUDA, compared with the CPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import SMALL_PAPER_RECIPE, make_clear_batch, make_hazy_batch, make_pil_image, run_onnx, train_adapter
from models import CONTRACT_MODELS
from PIL import Image
from videos import decode_frames, frames_to_rgb, write_video

from drn_adapter import evaluate, export_onnx, load_adapter
from drn_adapter.inference.batch import dehaze_directory

STREAM_GRAPH_COUNT = 2  # With and without the estimator.

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def cuda_adapted(adapted):
    return copy.deepcopy(adapted).cuda()


@pytest.fixture
def replayed_graphs(monkeypatch):
    """The CUDA graph of each replay. Idle threads of earlier tests are hidden, since they would prevent a capture."""
    graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(id(graph)), replay(graph)))
    other_threads = set(threading.enumerate()) - {threading.current_thread()}
    list_threads = threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: list(set(list_threads()) - other_threads))
    return graphs


def assert_close_to_cpu(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=5e-3, rtol=0)


def compute_mae(adapted):
    return (adapted.dehaze(make_hazy_batch()) - make_clear_batch()).abs().mean().item()


def make_panning_frames():
    panorama = np.asarray(make_pil_image(96, 160))
    return [panorama[:, left : left + 128].copy() for left in range(26)]


def make_large_pan(seed):
    """Return frames that a stream downsamples."""
    panorama = make_hazy_batch(1, 200, 360, seed)[0]
    return torch.stack([panorama[..., left : left + 320] for left in range(16)])


@pytest.mark.parametrize("recipe", ["default", SMALL_PAPER_RECIPE])
@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16-channels-last"])
def test_adapter_trained_with_cuda_matches_on_cpu(model, recipe, precision):
    adapted = train_adapter(
        model.cuda(), [make_hazy_batch()], recipe=recipe, precision=precision, save_to="a.safetensors"
    )
    cpu_adapted = load_adapter(model.cpu(), "a.safetensors")
    assert_close_to_cpu(adapted(make_hazy_batch().cuda()), cpu_adapted(make_hazy_batch()))


@pytest.mark.parametrize("name", CONTRACT_MODELS)
def test_training_reduces_error_of_contract_model(name):
    torch.manual_seed(0)
    model = CONTRACT_MODELS[name]().cuda()
    train_adapter(model, [make_hazy_batch()], steps=10, save_to="a.safetensors")
    base_error = compute_mae(load_adapter(model, "a.safetensors", strength=0))
    assert compute_mae(load_adapter(model, "a.safetensors")) < base_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("clear", [None, "clear"])
def test_cuda_loader_reaches_cpu_error(model, dtype, clear):
    batch = {"hazy": make_hazy_batch(), "clear": make_clear_batch()}
    expected = train_adapter(model, [batch], input_key="hazy", clear=clear, steps=30)
    batch = {key: images.to("cuda", dtype) for key, images in batch.items()}
    actual = train_adapter(copy.deepcopy(model).to("cuda", dtype), [batch], input_key="hazy", clear=clear, steps=30)
    assert compute_mae(actual) == pytest.approx(compute_mae(expected), abs=0.01)


def test_cpu_adapter_loads_on_cuda(model, adapted):
    adapted.save("a.safetensors")
    assert_close_to_cpu(
        load_adapter(copy.deepcopy(model).cuda(), "a.safetensors")(make_hazy_batch().cuda()), adapted(make_hazy_batch())
    )


@pytest.mark.parametrize("max_pixels", [None, 5000])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dehaze_returns_result_on_input_device(adapted, cuda_adapted, device, max_pixels):
    image = make_hazy_batch(1, 150, 201)
    result = cuda_adapted.dehaze(image.to(device), max_pixels=max_pixels)
    assert result.device.type == device
    assert_close_to_cpu(result, adapted.dehaze(image, max_pixels=max_pixels))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_downsampled_array_matches_cpu(adapted, cuda_adapted, dtype):
    max_value = np.iinfo(dtype).max
    array = (make_hazy_batch(1, 150, 201)[0].permute(1, 2, 0).numpy() * max_value).astype(dtype)
    actual = cuda_adapted.dehaze(array, max_pixels=5000)
    expected = adapted.dehaze(array, max_pixels=5000)
    np.testing.assert_allclose(actual / max_value, expected / max_value, atol=5e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_stream_matches_cpu(adapted, cuda_adapted, device):
    cuda_stream = cuda_adapted.stream()
    cpu_stream = adapted.stream()
    for frame in make_panning_frames():
        frame = torch.from_numpy(frame).permute(2, 0, 1) / 255
        result = cuda_stream(frame.to(device))
        assert result.device.type == device
        assert_close_to_cpu(result, cpu_stream(frame))


@pytest.mark.parametrize("trust_bias", [-99, 0, 99])
def test_stream_matches_cpu_across_cuts_and_changes_of_model(adapted, trust_bias, replayed_graphs):
    adapted = copy.deepcopy(adapted)
    adapted.output_block.weight.data.fill_(1)
    adapted.output_block.bias.data.fill_(trust_bias)
    cuda_adapted = copy.deepcopy(adapted).cuda()
    cuda_stream = cuda_adapted.stream()
    cpu_stream = adapted.stream()
    for seed, strength in enumerate([1, 1, 0.5, 1]):
        adapted.strength = cuda_adapted.strength = strength
        frames = make_large_pan(seed)
        with torch.inference_mode(seed == 0):
            actual = cuda_stream(frames)
        assert_close_to_cpu(actual, cpu_stream(frames))
        if seed == 2:  # This moves the weights to other addresses, and changes them there.
            for model in (adapted, cuda_adapted.cpu().cuda()):
                model.output_block.weight.data.fill_(0.7)
    assert len(replayed_graphs) > 20


def test_concurrent_streams_match_cpu_while_threads_synchronize_device(adapted, cuda_adapted, replayed_graphs):
    def run_stream(seed):
        stream = cuda_adapted.stream()
        outputs = []
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            for frame in make_large_pan(seed):
                outputs.append(stream(frame))
                torch.cuda.synchronize()
        return torch.stack(outputs)

    run_stream(0)
    replayed_graphs.clear()
    with ThreadPoolExecutor(4) as executor:
        for seed, actual in enumerate(executor.map(run_stream, range(4))):
            assert_close_to_cpu(actual, adapted.stream()(make_large_pan(seed)))
    assert len(set(replayed_graphs)) >= STREAM_GRAPH_COUNT


def test_later_streams_reserve_no_more_memory(cuda_adapted, replayed_graphs):
    reserved_bytes = []
    for _ in range(8):
        cuda_adapted.stream()(make_large_pan(0))
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert len(set(replayed_graphs)) >= STREAM_GRAPH_COUNT
    assert reserved_bytes[-1] == reserved_bytes[3]


def test_clip_replays_graphs_while_codec_threads_run(cuda_adapted, replayed_graphs, tmp_path):
    write_video(tmp_path / "video.mp4", make_panning_frames())
    assert dehaze_directory(cuda_adapted, tmp_path / "video.mp4", tmp_path / "output").written_count == 1
    assert len(set(replayed_graphs)) >= STREAM_GRAPH_COUNT


def test_realtime_stream_captures_graphs_after_background_keyframe(cuda_adapted, replayed_graphs):
    frames = make_large_pan(0)
    stream = cuda_adapted.stream(realtime=True)
    stream(torch.stack([0 * frames[0], frames[0]]))
    stream.pending.result()
    stream(frames[:1].repeat(16, 1, 1, 1))
    assert len(set(replayed_graphs)) >= STREAM_GRAPH_COUNT


def test_stream_runs_eagerly_if_capture_is_out_of_memory(adapted, cuda_adapted, replayed_graphs):
    failed_modules = []

    def fail_during_capture(module, args):
        if torch.cuda.is_current_stream_capturing():
            failed_modules.append(module)
            torch.empty(2**45, device="cuda")

    cuda_adapted.output_block.estimator.head.register_forward_pre_hook(fail_during_capture)
    assert_close_to_cpu(cuda_adapted.stream()(make_large_pan(0)), adapted.stream()(make_large_pan(0)))
    assert len(failed_modules) == 1
    assert replayed_graphs


def test_results_occupy_no_pinned_memory(cuda_adapted):
    frame = make_hazy_batch(1, 200, 320)[0]
    assert not cuda_adapted.dehaze(frame).is_pinned()
    assert not cuda_adapted.stream()(frame).is_pinned()


def test_realtime_stream_matches_cpu(adapted, cuda_adapted):
    frames = make_hazy_batch(2, 200, 320)
    stream = cuda_adapted.stream(realtime=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        stream(frames)
        stream.pending.result()
        actual = stream(frames[1:].repeat(80, 1, 1, 1))[-1]
    assert_close_to_cpu(actual, adapted.stream()(frames[1]))


def test_stream_matches_cpu_under_tf32(adapted, cuda_adapted, monkeypatch):
    frames = make_hazy_batch(1, 200, 320).repeat(3, 1, 1, 1)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert_close_to_cpu(cuda_adapted.stream()(frames), adapted.stream()(frames))


def test_verdict_matches_cpu(model, image_directory):
    adapted = train_adapter(model, image_directory, steps=30)
    actual = evaluate(copy.deepcopy(adapted).cuda(), image_directory, report="a.html")
    assert actual.verdict == evaluate(adapted, image_directory).verdict


def test_export_keeps_model_on_cuda(adapted, cuda_adapted):
    export_onnx(cuda_adapted, "a.onnx")
    assert_close_to_cpu(run_onnx("a.onnx", make_hazy_batch()), adapted.dehaze(make_hazy_batch()))
    assert all(weight.is_cuda for weight in cuda_adapted.parameters())


def test_commands_write_images_and_videos_that_match_cpu(run_cli, model_options, image_directory):
    write_video(image_directory / "video.mp4", make_panning_frames())
    adapt_arguments = ["adapt", image_directory, "-o", "a.safetensors", "--steps", 10, *model_options]
    assert run_cli(*adapt_arguments, "--device", "cuda")[0] == 0
    apply_arguments = ["apply", "a.safetensors", image_directory, *model_options]
    for device in ("cpu", "cuda"):
        assert run_cli(*apply_arguments, "-o", device, "--device", device)[0] == 0
    np.testing.assert_allclose(*(np.asarray(Image.open(f"{name}/0.png"), float) for name in ("cuda", "cpu")), atol=1)
    actual, expected = (frames_to_rgb(decode_frames(f"{name}/video.mp4")).astype(float) for name in ("cuda", "cpu"))
    assert np.abs(actual - expected).mean() < 2
