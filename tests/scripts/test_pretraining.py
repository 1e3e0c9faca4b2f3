"""Short runs of the pretraining scripts, on a generated directory."""

import itertools
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import make_clear_batch
from PIL import Image
from safetensors.torch import load_file

from drn_adapter import inject
from drn_adapter.blocks.haze import block as haze_block
from drn_adapter.media.image import tensor_to_pil
from scripts import pretrain_estimator
from scripts.pretrain_trust import pretrain_trust

SHIPPED_ESTIMATOR_PATH = haze_block.WEIGHTS_DIRECTORY / "estimator.safetensors"


@pytest.fixture(scope="module")
def clear_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clear")
    inverse_depth = Image.linear_gradient("L")
    sky = inverse_depth.point(lambda value: 255 * (value < 40))
    for index, image in enumerate(make_clear_batch(4)):
        planes = {"images": tensor_to_pil(image), "inverse_depth": inverse_depth, "sky": sky}
        for name, plane in planes.items():
            (directory / name).mkdir(exist_ok=True)
            plane.save(directory / name / f"{index}.png")
    return directory


@pytest.fixture
def run_pretraining(clear_directory, monkeypatch):
    """A function that pretrains a tiny estimator for 4 steps, timed by a fake clock."""
    monkeypatch.setattr(pretrain_estimator, "time", SimpleNamespace(monotonic=itertools.count(step=15).__next__))
    options = {"minutes": 1, "batch_size": 8, "size": 32, "widths": (8, 8, 8, 8)}
    yield partial(pretrain_estimator.pretrain_estimator, clear_directory, Path("estimator.safetensors"), **options)
    torch.set_flush_denormal(False)


def test_estimator_pretraining_saves_trained_weights(run_pretraining, monkeypatch):
    monkeypatch.setattr(pretrain_estimator, "VALIDATION_COUNT", 1)
    run_pretraining()
    weights = load_file("estimator.safetensors")
    assert weights.keys() == load_file(SHIPPED_ESTIMATOR_PATH).keys()
    assert all(weight.isfinite().all() for weight in weights.values())
    assert weights["head.weight"].any()  # It is initialized to zero.


def test_estimator_pretraining_resumes_after_last_validation(run_pretraining, monkeypatch):
    compute_loss = pretrain_estimator.compute_loss
    head_weights = []

    def interrupt_fourth_step(estimator, *images):
        head_weights.append(estimator.head.weight.detach().clone())
        if len(head_weights) == 4:
            raise KeyboardInterrupt
        return compute_loss(estimator, *images)

    monkeypatch.setattr(pretrain_estimator, "compute_loss", interrupt_fourth_step)
    monkeypatch.setattr(pretrain_estimator, "VALIDATION_COUNT", 2)
    monkeypatch.setattr(pretrain_estimator, "_validate", lambda *arguments: 0.0)
    with pytest.raises(KeyboardInterrupt):
        run_pretraining()
    run_pretraining()
    assert len(head_weights) == 6  # Steps 3 and 4 run twice.
    assert head_weights[4].any()
    assert torch.equal(head_weights[4], head_weights[2])


def test_trust_pretraining_saves_weights_that_inject_loads(clear_directory, model, monkeypatch, tmp_path):
    shutil.copy(SHIPPED_ESTIMATOR_PATH, tmp_path)
    pretrain_trust(clear_directory, SHIPPED_ESTIMATOR_PATH, Path("trust.safetensors"), pair_count=32, steps=20)
    monkeypatch.setattr(haze_block, "WEIGHTS_DIRECTORY", tmp_path)
    # assert_close also rejects NaN.
    torch.testing.assert_close(inject(model).output_block.trust.state_dict(), load_file("trust.safetensors"))
