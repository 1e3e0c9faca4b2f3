"""Write a noisy or JPEG-compressed copy of a data set: `python -m benchmarks.degrade --help`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from drn_adapter.data.discovery import find_media_files


def degrade_directory(
    input_directory: Path,
    output_directory: Path,
    noise: Annotated[float, typer.Option(help="The standard deviation of Gaussian noise, in levels of 255.")] = 0,
    quality: Annotated[int | None, typer.Option(help="Save as JPEG at this quality, in place of PNG.")] = None,
) -> None:
    """Degrade every image except those in a directory named clear. It shares no code with the haze simulator."""
    rng = np.random.default_rng(0)
    for path in find_media_files(input_directory):
        pixels = np.array(Image.open(path).convert("RGB"))
        is_hazy = path.parent.name != "clear"
        pixels = (pixels + rng.normal(0, noise * is_hazy, pixels.shape)).round().clip(0, 255).astype(np.uint8)
        output_path = output_directory / path.relative_to(input_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(
            output_path.with_suffix(".jpg" if quality and is_hazy else ".png"), quality=quality
        )


if __name__ == "__main__":
    typer.run(degrade_directory)
