"""Memory and startup time, each case in a separate process: `python -m benchmarks.scale --help`. Needs Linux."""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
import typer

from benchmarks.speed import parse_peak_gigabytes
from drn_adapter import adapt, inject
from drn_adapter.cli.options import IOOptions, ModelOptions, with_option_groups
from drn_adapter.data.discovery import find_media_files

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
STARTUP_SCRIPT = """
import time, torch
model = torch.nn.Conv2d(3, 3, 1)
model.load_state_dict(torch.load("weights.pth"))
start = time.perf_counter()
import drn_adapter
drn_adapter.load_adapter(model, "a.safetensors")
print(time.perf_counter() - start)
"""


@app.command("many")
@with_option_groups
def measure_large_directories(*, photos: Path, source: ModelOptions, io: IOOptions) -> None:
    """Measure a default run on directories of 1,000 and 10,000 symbolic links to the images."""
    paths = [path.absolute() for path in find_media_files(photos)]
    for file_count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as directory:
            for index in range(file_count):
                Path(directory, f"{index}{paths[index % len(paths)].suffix}").symlink_to(paths[index % len(paths)])
            seconds, gigabytes = run_in_subprocess(_time_adaptation, source, io, directory)
            print(f"{file_count}: {seconds:.1f} s, peak {gigabytes:.2f} GB")


@app.command("start-up")
def measure_startup() -> None:
    """Measure the seconds to import the package and load an adapter, once torch is imported."""
    with tempfile.TemporaryDirectory() as directory:
        model = torch.nn.Conv2d(3, 3, 1)
        torch.save(model.state_dict(), Path(directory, "weights.pth"))
        inject(model).save(Path(directory, "a.safetensors"))
        print(
            median(
                float(subprocess.check_output([sys.executable, "-c", STARTUP_SCRIPT], cwd=directory)) for _ in range(5)
            )
        )


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    """Call a function in a spawned process.

    Args:
        function: A picklable function.
        *arguments: Its arguments.

    Returns:
        Its result, and the process's peak resident memory in gigabytes.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_peak_memory, function, *arguments).result()


def _measure_peak_memory[Result](function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    result = function(*arguments)
    return result, parse_peak_gigabytes(Path("/proc/self/status").read_text())


def _time_adaptation(source: ModelOptions, io: IOOptions, directory: str) -> float:
    start = time.perf_counter()
    adapt(source.build(), directory, io=io.to_model_io(), save_to=None, progress=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    app()
