import json
from pathlib import Path

import pytest
from helpers import make_clear_batch, make_pil_image, train_adapter
from torch import nn
from typer.testing import CliRunner

from benchmarks import quality, verdict
from benchmarks.corruptions import CORRUPTIONS
from drn_adapter.media.image import tensor_to_pil


@pytest.fixture
def paired_directory():
    Path("pairs/hazy").mkdir(parents=True)
    Path("pairs/clear").mkdir()
    for seed in range(4):
        make_pil_image(64, 64, seed).save(f"pairs/hazy/{seed}.png")
        tensor_to_pil(make_clear_batch(1, seed=seed)[0]).save(f"pairs/clear/{seed}.png")


def test_quality_benchmark_scores_each_method_once(image_directory, paired_directory, model_options):
    methods = ["input", "base", "dark-channel", "pretrained"]
    methods += [f"{name}:steps=2" for name in ("default", "lora", "fine-tune")]
    command = ["run", "--name", "plain", "--adapt-on", str(image_directory), "--paired", "pairs", *model_options]
    for method_count in (3, len(methods)):
        method_options = [f"--method={method}" for method in methods[:method_count]]
        assert CliRunner().invoke(quality.app, command + method_options, catch_exceptions=False).exit_code == 0
    rows = [json.loads(line) for line in Path("quality.jsonl").read_text().splitlines()]
    assert [row["method"] for row in rows] == methods
    assert len({row["psnr"] for row in rows}) == len(methods)
    assert (
        f"| input | {rows[0]['psnr']:.2f} / {rows[0]['ssim']:.3f} |"
        in CliRunner().invoke(quality.app, ["table"]).output
    )


def test_quality_benchmark_rejects_unknown_method_before_training(image_directory, model_options):
    command = ["run", "--name=plain", f"--adapt-on={image_directory}", f"--haze-free={image_directory}", *model_options]
    assert CliRunner().invoke(quality.app, [*command, "--method=base", "--method=unknown"]).exit_code == 2
    assert not Path("quality.jsonl").exists()


def test_verdict_benchmark_counts_agreement(paired_directory):
    train_adapter(
        nn.Identity(), "pairs/hazy", ["@output"], steps=3, save_to="identity_pairs_hazy_default_0.safetensors"
    )
    command = ["run", "--name=identity", "--model=torch.nn:Identity", "--adapters=.", "--paired=pairs"]
    output = CliRunner().invoke(verdict.app, command, catch_exceptions=False).output
    assert all(f"| {variant} | 1 | 1 | 0 | 0 | 100% |" in output for variant in ("trained", "reversed"))
    assert f": 0 of {len(CORRUPTIONS)}" in output
    assert CliRunner().invoke(verdict.app, ["table"]).output in output
