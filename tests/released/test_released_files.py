"""Adapter files of earlier releases must keep their output. Never regenerate a file in fixtures/.

`inputs.safetensors` holds generated uint8 images with a gray sky, a blue sky, black bars, a whiteout, plain haze and
no haze. `outputs-0.2.0.safetensors` holds what release 0.2.0 returned for them, under the key `adapter@strength`,
as one batch in the order of the inputs' names, sampled at `SAMPLED_PIXELS`.
"""

from pathlib import Path

import pytest
import torch
from helpers import compute_mse, have_equal_weights, load_sample_batch, rewrite_adapter_file, train_adapter
from released_model import Plain
from safetensors.torch import load_file

from drn_adapter import built_in_dehazer, load_adapter
from drn_adapter.adapter.serialization import read_adapter
from drn_adapter.ops.synthetic import add_haze

FIXTURES = Path(__file__).with_name("fixtures")
VERSION_1 = ["version-1", "version-1-built-in"]
VERSION_2 = ["version-2-default", "version-2-paper", "version-2-pairs", "version-2-built-in"]
SAMPLED_PIXELS = (..., slice(1, None, 6), slice(1, None, 6))
TOLERANCE = 2e-5  # ten times the float32 rounding error of these outputs
CLEAR_IMAGES = load_sample_batch(["coffee", "chelsea"], 64)
HAZY_IMAGES = add_haze(CLEAR_IMAGES, 0.4, 0.75)


def build_base_model(adapter_name):
    if adapter_name.endswith("built-in"):
        return built_in_dehazer()
    model = Plain()
    tensors = load_file(FIXTURES / "version-1-base.safetensors")
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def load_released_adapter(name, **options):
    return load_adapter(build_base_model(name), FIXTURES / f"{name}.safetensors", **options)


def assert_matches_release(adapted, name, strength=1.0):
    inputs = load_file(FIXTURES / "inputs.safetensors")
    actual = adapted(torch.stack([inputs[key] for key in sorted(inputs)]) / 255)[SAMPLED_PIXELS]
    expected = load_file(FIXTURES / "outputs-0.2.0.safetensors")[f"{name}@{strength}"]
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("strength", [1.0, 0.5])
@pytest.mark.parametrize("name", VERSION_1 + VERSION_2)
def test_output_matches_release_0_2_0(name, strength):
    assert_matches_release(load_released_adapter(name, strength=strength), name, strength)


@pytest.mark.parametrize("name", VERSION_1 + VERSION_2)
def test_output_is_unchanged_after_saving_again(name):
    path = load_released_adapter(name, strength=0.5).save("again.safetensors")
    assert_matches_release(load_adapter(build_base_model(name), path), name)


@pytest.mark.parametrize(
    ("name", "reference"), [("version-1", "version-1-base"), ("version-1-built-in", "version-1-built-in-output")]
)
def test_output_matches_release_0_1_0(name, reference):
    tensors = load_file(FIXTURES / f"{reference}.safetensors")
    torch.testing.assert_close(load_released_adapter(name)(tensors["input"]), tensors["output"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "layers", "steps_done"),
    [
        ("version-1", ["mid", "@output"], 30),
        ("version-1-built-in", ["@output"], 20),
        ("version-2-default", ["first", "mid", "@output"], 150),
    ],
)
def test_layers_and_training_record_are_loaded(name, layers, steps_done):
    adapted = load_released_adapter(name)
    assert (adapted.layers, adapted.record.steps_done) == (layers, steps_done)


@pytest.mark.parametrize("name", VERSION_2)
def test_recomputed_fingerprint_matches_stored_fingerprint(name):
    stored, _ = read_adapter(FIXTURES / f"{name}.safetensors")
    recomputed, _ = read_adapter(load_released_adapter(name).save("again.safetensors"))
    assert recomputed.base.shapes == stored.base.shapes
    assert recomputed.base.response.values == pytest.approx(stored.base.response.values, abs=TOLERANCE)


# The blocks of version-2-paper saturate the base model's ReLU, so a loss on the output gives them no gradient.
@pytest.mark.parametrize("name", [name for name in VERSION_1 + VERSION_2 if name != "version-2-paper"])
def test_finished_adapter_can_continue_training(name):
    released = load_released_adapter(name)
    trained = train_adapter(released, [HAZY_IMAGES], steps=10, save_to="a.safetensors")
    output = load_adapter(build_base_model(name), trained.path)(HAZY_IMAGES)
    assert trained.block_configs == released.block_configs
    assert not torch.equal(output, released(HAZY_IMAGES))
    assert compute_mse(output, CLEAR_IMAGES) < compute_mse(HAZY_IMAGES, CLEAR_IMAGES)
    assert_matches_release(released, name)


@pytest.mark.parametrize("name", VERSION_1 + VERSION_2)
def test_unfinished_run_resumes_with_recorded_recipe(name):
    def add_two_steps(header, tensors):
        header["training"]["steps"] += 2

    path = rewrite_adapter_file(FIXTURES / f"{name}.safetensors", add_two_steps)
    unfinished = load_adapter(build_base_model(name), path)
    batch = {"hazy": HAZY_IMAGES, "clear": CLEAR_IMAGES}
    clear = "clear" if name.endswith("pairs") else None
    resumed = train_adapter(unfinished, [batch], input_key="hazy", clear=clear, steps=None)
    assert resumed.record.steps_done == unfinished.record.steps_done + 2
    assert resumed.record.recipe["learning_rate"] == unfinished.record.recipe["learning_rate"]
    assert not have_equal_weights(resumed, unfinished)
    assert compute_mse(resumed(HAZY_IMAGES), unfinished(HAZY_IMAGES).clamp(0, 1)) < 1e-3
