"""Figures 4 and 5 of the paper, for any model and image.

python paper_figures.py PHOTOS [--adapter FILE] [--other IMAGE] [--model net.py:Net --checkpoint weights.pth]
"""

from pathlib import Path

import torch
import typer
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_pil_image, to_tensor

from drn_adapter import Recipe, adapt, load_adapter
from drn_adapter.cli.options import IOOptions, ModelOptions, with_option_groups


def capture_block_features(adapted, image):
    """Return the dehazed image, and one channel of the first block's input and output, scaled to [0, 1]."""
    captured = []
    with adapted.blocks[0].register_forward_hook(
        lambda _, inputs, output: captured.extend([inputs[0].clone(), output.clone()])
    ):
        result = adapted.dehaze(image)
    before, after = (features[0].float().cpu() for features in captured[:2])
    channel = (after - before).abs().mean((1, 2)).argmax()  # The channel with the largest residual.
    low, high = torch.stack([before[channel], after[channel]]).aminmax()
    return result, *((features[channel] - low) / (high - low + 1e-9) for features in (before, after))


def swap_amplitude(style, structure):
    """Combine the amplitude spectrum of `style` with the phase spectrum of `structure`."""
    return torch.fft.ifft2(torch.polar(torch.fft.fft2(style).abs(), torch.fft.fft2(structure).angle())).real


def save_panels(panels, size, path):
    figure = Image.new("RGB", (size[0] * len(panels), size[1] + 24), "white")
    for column, (title, image) in enumerate(panels.items()):
        figure.paste(to_pil_image(image.clamp(0, 1)).resize(size), (column * size[0], 24))
        ImageDraw.Draw(figure).text((column * size[0] + 4, 4), title, "black", font_size=14)
    figure.save(path)


@with_option_groups
def main(photos: Path, *, adapter: Path | None = None, other: Path | None = None, source: ModelOptions, io: IOOptions):
    """Draw the first of PHOTOS. Without --adapter, a short run of the paper's recipe on them makes one.

    --other is the same scene under other haze, or none. It defaults to the adapted model's result.
    """
    if adapter:
        adapted = load_adapter(source.build(), adapter)
    else:
        recipe = Recipe.named("paper", batch_size=1, crop=128)
        adapted = adapt(source.build(), photos, io=io.to_model_io(), recipe=recipe, steps=100)
    pil_image = Image.open(min(photos.iterdir()) if photos.is_dir() else photos).convert("RGB")
    pil_image.thumbnail((512, 512))
    hazy = to_tensor(pil_image)

    result, before, after = capture_block_features(adapted, hazy)
    panels = {"hazy": hazy, f"{adapted.layers[0]}, before": before, "after its block": after, "adapted": result}
    save_panels(panels, pil_image.size, "figure-4.png")

    second_image = to_tensor(Image.open(other).convert("RGB").resize(pil_image.size)) if other else result
    swapped_panels = {
        "amplitude of B, phase of A": swap_amplitude(second_image, hazy),
        "amplitude of A, phase of B": swap_amplitude(hazy, second_image),
    }
    save_panels({"A": hazy, "B": second_image, **swapped_panels}, pil_image.size, "figure-5.png")


app = typer.Typer()
app.command()(main)
app(standalone_mode=False)
