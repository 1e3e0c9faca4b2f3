"""The speed benchmark: `python -m benchmarks.speed --help`. It reports medians of interleaved runs."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

from benchmarks import scoring
from benchmarks.baselines import start_training
from benchmarks.literal import LiteralMethod
from drn_adapter import Recipe, adapt, inject
from drn_adapter.cli.options import IOOptions, ModelOptions, with_option_groups
from drn_adapter.data.discovery import find_media_files
from drn_adapter.model.io import RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.precision import Precision, select_precision
from drn_adapter.ops.resizing import resize
from drn_adapter.ops.synthetic import make_hazy_probe

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
RoundsOption = Annotated[int, typer.Option(help="Timed runs of each variant.")]


@app.command("step")
@with_option_groups
def measure_step(
    *, photos: Path, batch_size: int = 6, rounds: RoundsOption = 5, source: ModelOptions, io: IOOptions
) -> None:
    """Time a step of the paper's recipe: model passes only, the literal method, float32 and the fastest precision."""
    recipe = Recipe.named("paper", batch_size=batch_size)
    adapted = inject(source.build(), io=io.to_model_io(), recipe=recipe)
    base = RGBModelWrapper(adapted.unadapted(), adapted.io)
    hazy = resize(scoring.read_batch(find_media_files(photos)[0]), recipe.crop, recipe.crop).repeat(batch_size, 1, 1, 1)
    hazy = hazy.to(get_device_and_dtype(base)[0])
    channel_counts = [config.channels for config in adapted.block_configs]
    literal = LiteralMethod(base.model, base.io, adapted.layers, channel_counts).to(hazy.device)
    optimizer = torch.optim.Adam(literal.blocks.parameters(), recipe.learning_rate)

    # The lower bound: gradients flow back to the first hooked layer, with no block and no loss.
    backward_model = RGBModelWrapper(adapted.unadapted(), base.io)
    backward_model.model.get_submodule(adapted.layers[0]).register_forward_hook(
        lambda _, __, y: y.requires_grad_().clone()
    )

    def run_model_passes() -> None:
        base(hazy)
        backward_model(hazy).mean().backward()

    def run_literal_step() -> None:
        literal(hazy).backward()
        optimizer.step()
        optimizer.zero_grad()

    fastest = select_precision("auto", RGBModelWrapper(adapted, base.io), hazy[:1], backward=True)
    precisions: dict[str, Precision] = {"float32": "float32", "fastest": fastest}
    variants: dict[str, Callable[[], object]] = {"model_only": run_model_passes, "literal": run_literal_step}
    for name, precision in precisions.items():
        student = inject(base.model, io=base.io, recipe=recipe)
        variants[name] = start_training(student, base, photos, recipe, 0, range(1000), precision).__next__
    megabytes = {name: measure_peak_megabytes(run) for name, run in variants.items()}  # Also the warmup.
    print_results(seconds=time_interleaved(variants, rounds), peak_megabytes=megabytes, fastest=fastest)


@app.command("inference")
@with_option_groups
def measure_inference(*, side: int = 512, rounds: RoundsOption = 5, source: ModelOptions, io: IOOptions) -> None:
    """Time `adapted(x)` and `model(x)` on one square image."""
    model = source.build()
    adapted = inject(model, io=io.to_model_io())
    x = adapted.io.to_input(adapted.io.pad(make_hazy_probe(side, side))).to(*get_device_and_dtype(model))
    with torch.no_grad():
        adapted(x)
        print_results(seconds=time_interleaved({"model": partial(model, x), "adapted": partial(adapted, x)}, rounds))


@app.command("run")
@with_option_groups
def measure_run(*, photos: Path, source: ModelOptions, io: IOOptions) -> None:
    """Time a complete default run, and one that trains only the output block."""
    model = source.build()
    torch.optim.Adam([torch.zeros(1)])  # Exclude the first optimizer's lazy imports from the timings.
    run_adapt = partial(adapt, model, photos, io=io.to_model_io(), save_to=None, progress=False)
    print_results(
        seconds=time_interleaved({"default": run_adapt, "@output": partial(run_adapt, ["@output"])}, rounds=1)
    )


def time_interleaved(variants: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time functions in alternation, so that changes in load affect them equally.

    Args:
        variants: The functions, by name.
        rounds: The number of calls of each.

    Returns:
        The median seconds, by name.
    """
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _, (name, run) in itertools.product(range(rounds), variants.items()):
        start = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - start)
    return {name: round(median(times), 4) for name, times in seconds.items()}


def measure_peak_megabytes(run: Callable[[], object]) -> int:
    """Return the peak increase in CPU tensor memory during `run`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = sorted(
        (event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]"
    )
    return int(max(itertools.accumulate(byte_count for _, byte_count in events))) // 2**20


def parse_peak_gigabytes(process_status: str) -> float:
    """Return the peak resident memory in `process_status`, the text of Linux's /proc/self/status."""
    return int(re.findall(r"VmHWM:\s*(\d+)", process_status)[0]) * 1024 / 1e9


def print_results(**values: Any) -> None:
    """Print `values` as one line of JSON."""
    print(json.dumps(values), flush=True)


if __name__ == "__main__":
    app()
