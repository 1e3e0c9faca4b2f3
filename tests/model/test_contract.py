"""The behavior that every supported model must have, for each edge case in `models.CONTRACT_MODELS`."""

import copy
import itertools
from types import SimpleNamespace

import models
import pytest
import torch
from helpers import SMALL_PAPER_RECIPE, have_equal_weights, make_clear_batch, make_hazy_batch, train_adapter

from drn_adapter import inject, load_adapter

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.fixture(
    scope="module", params=list(itertools.product(models.CONTRACT_MODELS, ["default", "paper", "named"])), ids="-".join
)
def case(request, tmp_path_factory):
    """A model, a copy of its initial state, and an untrained and a trained adapter for it."""
    name, configuration = request.param
    model = models.build_seeded(models.CONTRACT_MODELS[name])
    original = copy.deepcopy(model)
    layers = ["2" if name == "sequential root" else "mid", "@output"] if configuration == "named" else None
    recipe = SMALL_PAPER_RECIPE if configuration == "paper" else "default"
    path = tmp_path_factory.mktemp("contract") / "a.safetensors"
    return SimpleNamespace(
        model=model,
        original=original,
        configuration=configuration,
        images=make_hazy_batch().to(next(model.parameters()).dtype),
        untrained=inject(model, layers, recipe=recipe).train(),
        trained=train_adapter(model, [make_hazy_batch()], layers, recipe=recipe, save_to=path),
    )


def test_untrained_output_equals_base_output(case):
    expected = copy.deepcopy(case.model).eval().requires_grad_(False)(case.images.clone())
    torch.testing.assert_close(case.untrained(case.images.clone()), expected, rtol=0, atol=0)


def test_every_block_receives_gradients(case):
    loss = case.untrained.io.from_output(case.untrained(case.images.clone())).square().sum()
    loss.backward()
    assert loss.isfinite()
    assert all(block.weight.grad.abs().sum() > 0 for block in case.untrained.blocks)


def test_training_updates_every_block(case):
    assert all(block.weight.abs().sum() > 0 for block in case.trained.blocks)


def test_blocks_have_model_dtype(case):
    assert {block.weight.dtype for block in case.trained.blocks} == {case.images.dtype}


def test_default_recipe_reduces_error(case):
    if case.configuration != "paper":  # Two steps at the paper's learning rate have no measurable effect.
        initial_error = (case.untrained.dehaze(make_hazy_batch()) - make_clear_batch()).abs().mean()
        assert (case.trained.dehaze(make_hazy_batch()) - make_clear_batch()).abs().mean() < initial_error


def test_loaded_output_equals_trained_output(case):
    actual = load_adapter(case.model, case.trained.path)(case.images.clone())
    torch.testing.assert_close(actual, case.trained(case.images.clone()), rtol=0, atol=0)


def test_dehaze_accepts_any_size(case):
    assert case.trained.dehaze(make_hazy_batch(1, 37, 5)).shape == (1, 3, 37, 5)


def test_frozen_copy_keeps_original_weights(case):
    assert all(map(torch.equal, case.trained.base.state_dict().values(), case.original.state_dict().values()))


def test_user_model_is_not_modified(case):
    assert have_equal_weights(case.model, case.original)
    assert all(weight.requires_grad and weight.grad is None for weight in case.model.parameters())
    assert all(layer.training and not layer._forward_hooks for layer in case.model.modules())
