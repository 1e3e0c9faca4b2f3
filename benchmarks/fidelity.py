"""The quality loss of the fast paths for large images and video: `python -m benchmarks.fidelity --help`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import typer
from torch import Tensor
from torch.nn import functional as F

from benchmarks import scoring
from benchmarks.clips import read_frames
from benchmarks.speed import print_results
from drn_adapter import load_adapter
from drn_adapter.cli.options import ModelOptions, with_option_groups
from drn_adapter.evaluation.metrics import compute_reference_scores
from drn_adapter.inference.dehaze import dehaze_image
from drn_adapter.model.io import RGBModelWrapper
from drn_adapter.ops.dtypes import convert_to_float
from drn_adapter.ops.resizing import downsample_pixels

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
MAX_STABILITY_PIXELS = 30_000  # The stability test runs the base model on every frame.


@app.command("photos")
@with_option_groups
@torch.no_grad()
def measure_image_fidelity(*, adapter: Path, paired: Path, source: ModelOptions) -> None:
    """Score `dehaze` and the base model, downsampled in the same way, against ground truth."""
    adapted = load_adapter(source.build(), adapter)
    base = partial(dehaze_image, RGBModelWrapper(adapted.unadapted(), adapted.io))
    print_results(base=scoring.score_paired(base, paired), adapted=scoring.score_paired(adapted.dehaze, paired))


@app.command("video")
@with_option_groups
@torch.no_grad()
def measure_video_fidelity(
    *, adapter: Path, clip: Path, height: int | None = None, frames: int = 240, interval: int = 29, source: ModelOptions
) -> None:
    """Compare a stream with `dehaze` of every `interval`th frame, and its flicker with the base's in 8-bit levels.

    A photo as `clip` gives a pan over it.
    """
    adapted = load_adapter(source.build(), adapter)
    stream = adapted.stream()
    psnr_values = []
    contrast_ratios = []
    downsampled_frames = []
    for index, frame in enumerate(read_frames(clip, height, frames)):
        pixels = torch.from_numpy(frame).permute(2, 0, 1)
        output = convert_to_float(stream(pixels))[None]
        downsampled_frames.append(downsample_pixels(pixels, MAX_STABILITY_PIXELS))
        if (index + 1) % interval == 0:
            reference = convert_to_float(adapted.dehaze(pixels, 2**50))[None]
            psnr_values.append(compute_reference_scores(output, reference)["psnr"])
            contrast_ratios.append(_compute_local_contrast(output) / _compute_local_contrast(reference))
    print_results(
        mean_psnr=round(fmean(psnr_values), 1),
        min_psnr=round(min(psnr_values), 1),
        contrast_ratio=round(fmean(contrast_ratios), 2),
    )

    base = RGBModelWrapper(adapted.unadapted(), adapted.io)
    variants: dict[str, Callable[[Tensor], Tensor]] = {
        "base": partial(dehaze_image, base),
        "stream": lambda images: adapted.stream()(images),
    }
    for variant, dehaze in variants.items():
        pan_output = dehaze(torch.cat(downsampled_frames))
        static_output = dehaze(_add_moving_object(downsampled_frames[0]))
        metrics = {
            # A pan changes brightness smoothly, so flicker is the second difference of the means of a 4 x 4 grid.
            "flicker": F.adaptive_avg_pool2d(pan_output.mean(1), 4).diff(2, dim=0).abs().mean(),
            "brightness_change": pan_output.mean((1, 2, 3)).diff().abs().mean(),
            "static_region_change": static_output[:, :, : static_output.shape[2] // 2].diff(dim=0).abs().mean(),
        }
        print_results(variant=variant, **{name: round(255 * value.item(), 3) for name, value in metrics.items()})


def _compute_local_contrast(image: Tensor) -> float:
    """Return the mean standard deviation of the gray level in 8 x 8 windows."""
    return image.mean(1).unfold(1, 8, 8).unfold(2, 8, 8).std((3, 4)).mean().item()


def _add_moving_object(frame: Tensor, frame_count: int = 30) -> Tensor:
    """Repeat `frame` with a white box that moves across its lower half."""
    frames = frame.repeat(frame_count, 1, 1, 1)
    height, width = frame.shape[2:]
    for index, right in enumerate(torch.linspace(0, 1.4 * width, frame_count).long().tolist()):
        frames[index, :, height * 13 // 20 : height * 18 // 20, max(0, right - width * 2 // 5) : right] = 1
    return frames


if __name__ == "__main__":
    app()
