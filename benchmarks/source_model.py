"""Train a network that has no published weights on plain synthetic haze: `python -m benchmarks.source_model --help`."""

from __future__ import annotations

from pathlib import Path

import torch
import typer

from drn_adapter import ModelIO
from drn_adapter.cli.options import IOOptions, ModelOptions, with_option_groups
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from scripts.pretrain_demo_dehazer import train_on_uniform_haze

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)


class UnpaddedRGBModelWrapper(RGBModelWrapper):
    """Skips padding, since training crops may be smaller than `ModelIO.min_size`."""

    def forward(self, rgb: torch.Tensor) -> torch.Tensor:
        return self.io.from_output(self.model(self.io.to_input(rgb).to(*get_device_and_dtype(self.model))))


@app.command()
@with_option_groups
def train_model(
    *,
    output: Path,
    steps: int,
    batch_size: int = 2,
    side: int = 64,
    learning_rate: float = 3e-4,
    source: ModelOptions,
    io: IOOptions,
) -> None:
    """Write a state dict for `--checkpoint`."""
    model = UnpaddedRGBModelWrapper(source.build(), io.to_model_io() or ModelIO())
    train_on_uniform_haze(lambda: model, steps, batch_size, side, learning_rate)
    torch.save(model.model.state_dict(), output)


if __name__ == "__main__":
    app()
