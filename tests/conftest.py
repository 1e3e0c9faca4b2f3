import sys
from pathlib import Path

import pytest
import torch
from helpers import make_pil_image, perturb_block_weights
from hypothesis import settings
from models import Plain, build_seeded

from drn_adapter import inject
from drn_adapter.cli.app import main

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    return build_seeded(Plain)


@pytest.fixture
def adapted(model):
    return perturb_block_weights(inject(model, ["mid", "@output"]))


@pytest.fixture
def image_directory():
    directory = Path("photos")
    directory.mkdir()
    for index in range(3):
        make_pil_image(seed=index).save(directory / f"{index}.png")
    return directory


@pytest.fixture
def model_options(model):
    torch.save(model.state_dict(), "weights.pth")
    return [
        "--model",
        f"{Path(__file__).with_name('models.py')}:Plain",
        "--checkpoint",
        "weights.pth",
        "--device",
        "cpu",
    ]


@pytest.fixture
def apply_identity(run_cli):
    """A function that runs `apply` with an identity model and an untrained adapter."""
    inject(torch.nn.Identity()).save("same.safetensors")
    return lambda image_directory, output_path="out": run_cli(
        "apply", "same.safetensors", image_directory, "-o", output_path, "--model", "torch.nn:Identity"
    )


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line, and returns its exit code and its combined stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["drn-adapter", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        code = exit_info.value.code
        return (1, captured.err + code) if isinstance(code, str) else (code or 0, captured.out + captured.err)

    return run_command
