import copy

import models
import pytest
import torch
from helpers import have_equal_weights, make_hazy_batch, train_adapter
from torch import nn

from drn_adapter import ModelError, load_adapter


def test_frozen_copy_shares_weight_storage(model, adapted):
    assert adapted.base.mid.weight.data_ptr() == model.mid.weight.data_ptr()


def test_overridden_train_may_return_none():
    assert not train_adapter(models.TrainReturnsNone(), [make_hazy_batch()], ["mid"]).train().base.training


@pytest.mark.parametrize("factory", [models.CachesFeatures, models.StoredLambda])
def test_closures_are_rebound_to_frozen_copy(factory):
    model = models.build_seeded(factory)
    images = make_hazy_batch()
    expected = model(images)  # CachesFeatures now stores non-leaf tensors.
    adapted = train_adapter(model, [images], ["mid"])
    assert not torch.equal(adapted(images), expected)
    assert torch.equal(adapted.unadapted()(images), expected)
    assert adapted.double()(images.double()).dtype == torch.float64
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("get_module", [lambda a: a, lambda a: a.base.mid, nn.Sequential, lambda a: a.unadapted()])
def test_load_state_dict_does_not_modify_user_model(model, adapted, get_module):
    original = copy.deepcopy(model)
    module = get_module(adapted)
    module.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in module.state_dict().items()})
    assert not any(weight.any() for weight in module.parameters())
    assert have_equal_weights(model, original)


def test_compiled_forward_attribute_runs_blocks(model, adapted):
    path = adapted.save("a.safetensors")
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(load_adapter(model, path)(make_hazy_batch()), adapted(make_hazy_batch()))


def test_function_as_forward_attribute_is_rejected(model, adapted):
    path = adapted.save("a.safetensors")
    model.forward = lambda x: models.Plain.forward(model, x)
    with pytest.raises(ModelError, match="forward"):
        load_adapter(model, path)
