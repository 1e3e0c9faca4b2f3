"""Speed and memory on large images and video: `python -m benchmarks.large --help`. Needs Linux and the video extra."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import av
import numpy as np
import torch
import typer
from PIL import Image
from torch import Tensor, nn

from benchmarks import scoring
from benchmarks.clips import CAMERA_FRAME_RATE, ENCODER_OPTIONS, read_frames, write_video
from benchmarks.speed import parse_peak_gigabytes, print_results, time_interleaved
from drn_adapter import AdaptedModel, adapt, load_adapter
from drn_adapter.cli.options import ModelOptions, with_option_groups
from drn_adapter.inference.batch import dehaze_directory
from drn_adapter.inference.dehaze import DOWNSAMPLED_PIXELS
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.precision import AutocastWrapper, select_precision
from drn_adapter.ops.resizing import resize_to_area

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
STREAM_FRAME_COUNT = 240
# A child's `ru_maxrss` would include this process's memory.
MEASURED_COMMAND = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("drn_adapter", run_name="__main__")
"""
ArrayFunction = Callable[[np.ndarray], np.ndarray]


@app.command("speed")
@with_option_groups
def measure_speed(
    *,
    adapter: Path,
    clip: Annotated[Path | None, typer.Option(help="Times streams and clips. A photo gives a pan over it.")] = None,
    photo: Annotated[Path | None, typer.Option(help="Times 24 megapixels.")] = None,
    adapt_on: Annotated[Path | None, typer.Option(help="Times a default run on this directory.")] = None,
    height: Annotated[int, typer.Option(help="The frames' height, at an aspect ratio of 16:9.")] = 720,
    clip_frames: Annotated[int, typer.Option(help="The clip's length. 0 times only the streams.")] = 1800,
    source: ModelOptions,
) -> None:
    """Compare each interface with a plain loop that runs the base model on every pixel of every frame.

    On a CPU, where that loop takes seconds for a frame, it is timed on one and scaled by the number of pixels.
    """
    adapted = load_adapter(source.build(), adapter)
    base = RGBModelWrapper(adapted.unadapted(), adapted.io)
    is_cpu = get_device_and_dtype(base)[0].type == "cpu"
    run_base = partial(_run_plainly, base)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if clip:
            frames = read_frames(clip, height, STREAM_FRAME_COUNT)
            _measure_streams(adapted, frames, run_base, 1 if is_cpu else len(frames))
        if clip and clip_frames:
            write_video(directory / "input.mp4", frames, clip_frames)
            plain_count = 1 if is_cpu else clip_frames
            plain_seconds = _measure_seconds(partial(_transcode_plainly, directory, run_base, plain_count))
            seconds, _ = _measure_apply(adapted, adapter, source, directory / "input.mp4")
            frame_rates = {interface: round(clip_frames / value, 1) for interface, value in seconds.items()}
            print_results(row="clip, frames a second", plain=round(plain_count / plain_seconds, 2), **frame_rates)
        if photo:
            Image.open(photo).resize((6000, 4000)).save(directory / "24.jpg", quality=92)
            pixels = np.array(Image.open(directory / "24.jpg"))
            plain_pixels = pixels[:1000, :1000] if is_cpu else pixels
            variants = {"plain": partial(run_base, plain_pixels), "array": partial(adapted.dehaze, pixels)}
            seconds = time_interleaved(dict(variants), 1 if is_cpu else 5)
            seconds["plain"] *= pixels.size / plain_pixels.size
            file_seconds, gigabytes = _measure_apply(adapted, adapter, source, directory / "24.jpg")
            seconds = {interface: round(value, 3) for interface, value in (seconds | file_seconds).items()}
            print_results(row="24 megapixels, seconds", **seconds, peak_gigabytes=round(gigabytes, 2))
    if adapt_on:
        run_adapt = partial(adapt, source.build(), adapt_on, io=adapted.io, save_to=None, progress=False)
        print_results(row="adapt, seconds", python=round(_measure_seconds(run_adapt), 1))


@app.command("precision")
@with_option_groups
@torch.no_grad()
def measure_precision(*, adapter: Path, photo: Path, rounds: int = 3, source: ModelOptions) -> None:
    """Time the precision that "auto" selects for downsampled large images against float32."""
    adapted = load_adapter(source.build(), adapter)
    model = RGBModelWrapper(adapted, adapted.io)
    image = resize_to_area(scoring.read_batch(photo), DOWNSAMPLED_PIXELS)
    selected = select_precision("auto", model, image)
    variants: dict[str, Callable[[], object]] = {
        name: partial(AutocastWrapper(model, name), image) for name in ("float32", selected)
    }
    print_results(selected=selected, seconds=time_interleaved(variants, rounds))


@app.command("memory")
@with_option_groups
def measure_memory(*, adapter: Path, clip: Path, frames: int = 48, source: ModelOptions) -> None:
    """Measure the peak memory of `apply` on a 720p video, and on one ten times as long."""
    for frame_count in (frames, 10 * frames):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "input.mp4")
            write_video(path, read_frames(clip, 720, frames), frame_count)
            print_results(frames=frame_count, peak_gigabytes=round(_run_apply_command(adapter, source, path), 3))


def _measure_streams(
    adapted: AdaptedModel, frames: list[np.ndarray], run_base: ArrayFunction, plain_count: int
) -> None:
    """Time a stream at full speed, and the slowest frame of a realtime stream that a camera feeds."""
    if plain_count > 1:  # A GPU selects its kernels on the first call for each size.
        adapted.stream()(run_base(frames[0]))
    plain_seconds = sum(_measure_seconds(partial(run_base, frame)) for frame in frames[:plain_count])
    stream = adapted.stream()
    seconds = sum(_measure_seconds(partial(stream, frame)) for frame in frames)
    stream = adapted.stream(realtime=True)
    latencies = []
    for frame in frames:
        latencies.append(_measure_seconds(partial(stream, frame)))
        time.sleep(max(0, 1 / CAMERA_FRAME_RATE - latencies[-1]))
    print_results(
        row="stream, frames a second",
        plain=round(plain_count / plain_seconds, 2),
        python=round(len(frames) / seconds, 1),
        slowest_realtime_milliseconds=round(1000 * max(latencies[1:])),
    )


def _measure_apply(
    adapted: AdaptedModel, adapter: Path, source: ModelOptions, input_path: Path
) -> tuple[dict[str, float], float]:
    """Return the seconds from file to file by interface, with the command line's startup, and its peak gigabytes."""
    python_seconds = _measure_seconds(partial(dehaze_directory, adapted, input_path, input_path.with_name("python")))
    start = time.perf_counter()
    gigabytes = _run_apply_command(adapter, source, input_path)
    return {"python": python_seconds, "command_line": time.perf_counter() - start}, gigabytes


def _run_apply_command(adapter: Path, source: ModelOptions, input_path: Path) -> float:
    """Run `drn-adapter apply` in a new process, and return its peak resident memory in gigabytes."""
    arguments = ["apply", str(adapter), str(input_path), "-o", tempfile.mkdtemp(dir=input_path.parent)]
    command = [sys.executable, "-c", MEASURED_COMMAND, *arguments, *_format_model_options(source)]
    return parse_peak_gigabytes(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


@torch.inference_mode()
def _run_plainly(model: nn.Module, array: np.ndarray) -> np.ndarray:
    """Dehaze H x W x 3 uint8 at full resolution. Only uint8 crosses to and from the device."""
    hazy = torch.from_numpy(array).to(get_device_and_dtype(model)[0]).permute(2, 0, 1)[None] / 255
    dehazed: Tensor = model(hazy)[0]
    return dehazed.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()


def _transcode_plainly(directory: Path, dehaze: ArrayFunction, frame_count: int) -> None:
    """Decode, dehaze and encode in one loop, with threads in the codecs and the encoder settings of `apply`."""
    with av.open(directory / "input.mp4") as source, av.open(directory / "plain.mp4", "w") as output:
        decoder = source.streams.video[0]
        decoder.codec_context.thread_type = "AUTO"
        encoder = output.add_stream(
            "libx264",
            CAMERA_FRAME_RATE,
            options=ENCODER_OPTIONS,
            width=decoder.codec_context.width,
            height=decoder.codec_context.height,
        )
        encoder.codec_context.thread_type = "AUTO"
        for frame in itertools.islice(source.decode(decoder), frame_count):
            dehazed = dehaze(frame.to_ndarray(format="rgb24"))
            output.mux(encoder.encode(av.VideoFrame.from_ndarray(dehazed, format="rgb24")))
        output.mux(encoder.encode(None))


def _format_model_options(source: ModelOptions) -> list[str]:
    options = [(name, getattr(source, name)) for name in ("model", "checkpoint", "device")]
    return [f"--{name}={value}" for name, value in (*options, *(("arg", arg) for arg in source.arg or [])) if value]


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


if __name__ == "__main__":
    app()
