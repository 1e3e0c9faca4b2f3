"""The commands. Their docstrings are the `--help` text. `--help` and `info` must not import torch."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

import drn_adapter
from drn_adapter.cli.errors import format_error
from drn_adapter.cli.options import IOOptions, LoadOptions, ModelOptions, with_option_groups
from drn_adapter.errors import AdapterError, format_exception_summary, is_out_of_memory

app = typer.Typer(
    help="Adapt any PyTorch dehazer to real haze, from unlabeled images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

WORSE_EXIT_CODE = 3  # 1 is an AdapterError or a skipped file, and 2 is a usage error.

AdapterArgument = Annotated[str, typer.Argument(metavar="FILE", help="An adapter: a path, or hf://owner/repo/file.")]
InputArgument = Annotated[
    Path, typer.Argument(metavar="PHOTOS", help="A directory of hazy images or videos, or one file.")
]
RecipeOption = Annotated[Literal["default", "paper"], typer.Option(help="The default method, or the paper's.")]
PrecisionOption = Annotated[
    Literal["auto", "float32", "float32-channels-last", "bfloat16", "bfloat16-channels-last"],
    typer.Option(help="auto selects the fastest accurate setting."),
]
MaxPixelsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="The maximum width times height of the model's input. A larger image is downsampled, and the model's "
        "residual is upsampled. Default: images above 2100000 pixels run at 262144, and video frames at up to "
        "1000000, within a compute budget on a CPU.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The PNG to write. Default: drn_adapter_demo.png.")
    ] = None,
) -> None:
    """Adapt the built-in dehazer to real fog, and write input, base and adapted side by side."""
    from drn_adapter.demo.demo import run_demo

    run_demo(output)


@app.command()
@with_option_groups
def adapt(
    photos: InputArgument,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: drn_adapter.safetensors, numbered if it exists.")
    ] = None,
    layer: Annotated[list[str] | None, typer.Option(help="A layer's name or a glob pattern. Repeatable.")] = None,
    recipe: RecipeOption = "default",
    steps: Annotated[int | None, typer.Option(help="Default: the recipe's.")] = None,
    seed: int = 0,
    precision: PrecisionOption = "float32",
    compile: Annotated[bool, typer.Option("--compile", help="Train under torch.compile.")] = False,
    resume: Annotated[str | None, typer.Option(metavar="FILE", help="Resume training from this adapter.")] = None,
    clear: Annotated[Path | None, typer.Option(help="A ground-truth directory, for supervised training.")] = None,
    note: Annotated[str | None, typer.Option(help="Text to store in the file, which `info` shows.")] = None,
    model_options: ModelOptions,
    io_options: IOOptions,
) -> None:
    """Train an adapter on hazy images or videos."""
    if resume:
        adapted = LoadOptions().load_adapter(model_options, resume)
    else:
        adapted = drn_adapter.inject(model_options.build(), layer or None, io=io_options.to_model_io(), recipe=recipe)
        model_options.check_base_output(adapted)
    adapted.description = replace(adapted.description, **model_options.get_description_fields())
    drn_adapter.adapt(
        adapted,
        photos,
        (layer or None) if resume else None,
        io=io_options.to_model_io() if resume else None,
        clear=clear,
        note=note,
        recipe=recipe,
        steps=steps,
        seed=seed,
        save_to=output or ...,
        precision=precision,
        compile=compile,
    )


@app.command()
@with_option_groups
def apply(
    file: AdapterArgument,
    photos: InputArgument,
    *,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="The output directory, or for one input a file such as x.jpg or x.mp4."),
    ],
    max_pixels: MaxPixelsOption = None,
    precision: PrecisionOption = "auto",
    video_bit_depth: Annotated[
        Literal[8, 10] | None,
        typer.Option(help="Bits per sample of output videos. Default: 10 for an input of more than 8, otherwise 8."),
    ] = None,
    load_options: LoadOptions,
    model_options: ModelOptions,
) -> None:
    """Dehaze images and videos with an adapter."""
    from drn_adapter.inference.batch import dehaze_directory

    adapted = load_options.load_adapter(model_options, file)
    written_count, skipped_count = dehaze_directory(adapted, photos, output, precision, max_pixels, video_bit_depth)
    typer.echo(f"Wrote {written_count} of {written_count + skipped_count} files to {output}")
    if skipped_count:
        raise typer.Exit(1)


@app.command()
@with_option_groups
def evaluate(
    file: AdapterArgument,
    photos: InputArgument,
    *,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The HTML report to write.")] = None,
    clear: Annotated[Path | None, typer.Option(help="A ground-truth directory, for PSNR and SSIM.")] = None,
    max_pixels: MaxPixelsOption = None,
    json: JsonOption = False,
    fail_if_worse: Annotated[
        bool,
        typer.Option(
            "--fail-if-worse",
            help=f"Exit with {WORSE_EXIT_CODE} if the verdict is worse, and otherwise with 1 if a file was skipped.",
        ),
    ] = False,
    load_options: LoadOptions,
    model_options: ModelOptions,
) -> None:
    """Compare an adapter with its base model on images or video frames."""
    adapted = load_options.load_adapter(model_options, file)
    evaluation = drn_adapter.evaluate(adapted, photos, clear=clear, report=output, max_pixels=max_pixels)
    typer.echo(evaluation.to_json() if json else evaluation)
    if output:
        typer.echo(f"Wrote the report to {output}", err=True)
    if fail_if_worse and evaluation.verdict == "worse":
        raise typer.Exit(WORSE_EXIT_CODE)
    if fail_if_worse and evaluation.skipped:
        raise typer.Exit(1)


@app.command()
@with_option_groups
def layers(*, recipe: RecipeOption = "default", model_options: ModelOptions, io_options: IOOptions) -> None:
    """List the layers that can take a block, and mark those that the recipe selects."""
    from drn_adapter.cli.describe import describe_layers

    typer.echo(
        describe_layers(drn_adapter.find_layers(model_options.build(), io=io_options.to_model_io(), recipe=recipe))
    )


@app.command()
def info(file: AdapterArgument, json: JsonOption = False) -> None:
    """Print an adapter's metadata, without loading the model."""
    from drn_adapter.cli.describe import describe_adapter

    typer.echo(describe_adapter(file, json))


@app.command()
@with_option_groups
def export(
    file: AdapterArgument,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    max_pixels: Annotated[
        int | None, typer.Option(metavar="N", help="Downsample larger images in the graph. Default: no limit.")
    ] = None,
    load_options: LoadOptions,
    model_options: ModelOptions,
) -> None:
    """Export the base model and the adapter as one ONNX file, verified with onnxruntime."""
    difference = drn_adapter.export_onnx(load_options.load_adapter(model_options, file), output, max_pixels=max_pixels)
    typer.echo(f"Wrote {output}. In onnxruntime it is within {difference:.1e} of PyTorch.")


def main() -> None:
    """Run the command in `sys.argv`. An `AdapterError`, `OSError` or failed allocation exits with one message."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, this saves a checkpoint.
    try:
        app()
    except (AdapterError, OSError) as error:
        sys.exit(format_error(error))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            f"Error: Out of memory ({format_exception_summary(error).removesuffix(': ')}). Select another --device, "
            "or lower --max-pixels for apply, evaluate and export."
        )
