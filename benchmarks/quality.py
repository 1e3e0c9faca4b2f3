"""The quality benchmark: `python -m benchmarks.quality run --help`. It resumes from the results file."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
import typer

from benchmarks import scoring
from benchmarks.methods import METHOD_NAMES, TrainedMethod, make_method, parse_method
from drn_adapter import inject
from drn_adapter.cli.options import IOOptions, ModelOptions, with_option_groups
from drn_adapter.evaluation.metrics import Scores
from drn_adapter.model.io import RGBModelWrapper
from drn_adapter.model.precision import Precision

app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
ResultsOption = Annotated[Path, typer.Option(help="A JSON Lines file.")]
DECIMALS_BY_METRIC = {"psnr": 2, "ssim": 3, "tint": 1, "fade": 2, "brisque": 1, "niqe": 2, "map": 1, "map50": 1}


@app.command("run")
@with_option_groups
def run_benchmark(
    *,
    name: Annotated[str, typer.Option(help="The model's name in the results.")],
    adapt_on: Annotated[Path, typer.Option(help="Hazy training images.")],
    method: Annotated[list[str], typer.Option(help="A name with overrides: paper:phase=0,steps=300")] = METHOD_NAMES,
    paired: Annotated[list[Path] | None, typer.Option(help="A directory that holds hazy/ and clear/.")] = None,
    haze_free: Annotated[Path | None, typer.Option(help="Haze-free images, which should be unchanged.")] = None,
    grey: Annotated[Path | None, typer.Option(help="Images whose gray copies should stay gray.")] = None,
    unlabeled: Annotated[Path | None, typer.Option(help="Images for FADE, BRISQUE and NIQE.")] = None,
    metric_files: Annotated[Path | None, typer.Option(help="Local brisque* and niqe* parameter files.")] = None,
    boxes: Annotated[Path | None, typer.Option(help="Object boxes for --unlabeled, to measure mAP.")] = None,
    seed: int = 0,
    precision: Precision = "float32",
    keep: Annotated[Path | None, typer.Option(help="A directory to save the adapters in.")] = None,
    results: ResultsOption = Path("quality.jsonl"),
    source: ModelOptions,
    io: IOOptions,
) -> None:
    """Train each method on one model and one directory, and score it on each test."""
    for spec in method:
        parse_method(spec)  # Validate every spec before training any.
    untrained = inject(source.build(), ["@output"], io=io.to_model_io())
    base = RGBModelWrapper(untrained.unadapted(), untrained.io)
    tests: dict[str, Callable[[scoring.Dehaze], Scores]] = {
        str(directory): partial(scoring.score_paired, directory=directory) for directory in paired or []
    }
    if haze_free:
        tests[f"haze-free {haze_free}"] = partial(scoring.score_haze_free, directory=haze_free)
    if grey:
        tests[f"grey {grey}"] = partial(scoring.score_gray_copies, directory=grey)
    if unlabeled:
        tests[str(unlabeled)] = partial(
            scoring.score_unlabeled, directory=unlabeled, metric_files=metric_files, boxes=boxes
        )

    def read_finished_rows(spec: str) -> dict[str, dict[str, Any]]:
        key = {"model": name, "adapted_on": str(adapt_on), "method": spec, "seed": seed}
        return {row["test"]: row for row in read_rows(results) if key.items() <= row.items()}

    def get_default_seconds() -> float:
        return (
            next((float(row["seconds"]) for row in read_finished_rows("default").values()), 0)
            or train_method("default").seconds
        )

    @cache
    def train_method(spec: str) -> TrainedMethod:
        trained = make_method(spec, base, adapt_on, seed, get_default_seconds, precision)
        if keep and trained.adapted:
            trained.adapted.save(
                keep / (re.sub(r"[^\w=.-]+", "_", f"{name} {adapt_on} {spec} {seed}") + ".safetensors")
            )
        return trained

    torch.optim.Adam([torch.zeros(1)])  # Exclude the first optimizer's lazy imports from the timings.
    for spec in method:
        for test in [test for test in tests if test not in read_finished_rows(spec)]:
            trained = train_method(spec)
            with torch.no_grad():
                scores = tests[test](partial(_dehaze_and_clamp, trained.dehaze))
            row = {"model": name, "adapted_on": str(adapt_on), "method": spec, "seed": seed, "test": test}
            row |= {
                "seconds": round(trained.seconds, 1),
                "steps": trained.steps,
                "parameters": trained.parameter_count,
                **scores,
            }
            with results.open("a") as file:
                file.write(json.dumps(row) + "\n")
            print(json.dumps(row), flush=True)


@app.command("table")
def print_tables(results: ResultsOption = Path("quality.jsonl")) -> None:
    """Print a Markdown table for each test: a row for each method, a column for each model."""
    groups: dict[tuple[str, str], dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for row in read_rows(results):
        label = row["method"] + (f" (seed {row['seed']})" if row["seed"] else "")
        groups[row["adapted_on"], row["test"]][label][row["model"]] = row
    for (adapted_on, test), methods in groups.items():
        models = list(dict.fromkeys(model for rows in methods.values() for model in rows))
        first_row = next(iter(next(iter(methods.values())).values()))
        metrics = [key for key in first_row if key in DECIMALS_BY_METRIC]
        print(f"\n### Adapted on {adapted_on}, scored on {test}: {' / '.join(metrics)}\n")
        print(f"| Method | {' | '.join(models)} | Mean | Seconds |\n{'| --- ' * (len(models) + 3)}|")
        for label, rows in methods.items():
            cells = [_format_cell([rows[model]] if model in rows else [], metrics) for model in models]
            mean = _format_cell(list(rows.values()) if len(rows) == len(models) else [], metrics)
            print(f"| {label} | {' | '.join(cells)} | {mean} | {fmean(row['seconds'] for row in rows.values()):.0f} |")


def read_rows(results: Path) -> list[dict[str, Any]]:
    """Return the rows of the JSON Lines file `results`, or an empty list if it does not exist."""
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def _format_cell(rows: list[dict[str, Any]], metrics: list[str]) -> str:
    available_metrics = [key for key in metrics if rows and all(key in row for row in rows)]
    return " / ".join(f"{fmean(row[key] for row in rows):.{DECIMALS_BY_METRIC[key]}f}" for key in available_metrics)


def _dehaze_and_clamp(dehaze: scoring.Dehaze, hazy: torch.Tensor) -> torch.Tensor:
    return dehaze(hazy).clamp(0, 1).cpu()


if __name__ == "__main__":
    app()
