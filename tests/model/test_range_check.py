from functools import partial

import models
import pytest
from helpers import make_hazy_batch, train_adapter

from drn_adapter import DataError, ModelError, ModelIO, built_in_dehazer, inject

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
RESIDE = {"mean": (0.64, 0.6, 0.58), "std": (0.14, 0.15, 0.152)}
NON_RANGE_FIELDS = [{"bgr": True}, {"multiple_of": 4}, {"min_size": 80}]


@pytest.fixture
def model_255():
    return models.build_seeded(partial(models.CustomRange, 255, 0, False))


@pytest.mark.parametrize("fields", NON_RANGE_FIELDS)
def test_model_range_is_checked_without_explicit_range(model_255, fields):
    with pytest.raises(ModelError) as error:
        inject(model_255, io=ModelIO(**fields))
    assert error.value.suggested_values == {"input_range": (0, 255)}


@pytest.mark.parametrize("fields", NON_RANGE_FIELDS)
def test_loader_range_is_checked_without_explicit_range(model, fields):
    with pytest.raises(DataError, match=r"input_range=\(0, 255\)"):
        train_adapter(model, [make_hazy_batch() * 255], io=ModelIO(**fields))


@pytest.mark.parametrize("io", [ModelIO(), *(ModelIO(input_range=(0, 1), **fields) for fields in NON_RANGE_FIELDS)])
def test_explicit_range_skips_check(model_255, io):
    assert inject(model_255, ["@output"], io=io).io.input_range == (0, 1)


@pytest.mark.parametrize("expected", [IMAGENET, RESIDE, {"input_range": (0, 255)}])
def test_error_suggests_normalization_of_trained_model(expected):
    model = built_in_dehazer()
    model.register_forward_pre_hook(lambda _, args: ModelIO(**expected).from_input(args[0]))
    with pytest.raises(ModelError) as error:
        inject(model)
    assert error.value.suggested_values == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2, -1), {"input_range": (-1, 1), "output_range": (-1, 1)}),
        ((255, 0, False), {"input_range": (0, 255)}),
        ((1 / 0.147, -0.607 / 0.147, False), RESIDE),
    ],
)
def test_error_message_names_model_io_and_no_option(arguments, expected):
    with pytest.raises(ModelError) as error:
        inject(models.build_seeded(partial(models.CustomRange, *arguments)))
    assert f"io={ModelIO(**expected)}" in str(error.value)
    assert "--" not in str(error.value)


def test_residual_output_is_rejected():
    with pytest.raises(ModelError, match="residual"):
        inject(models.build_seeded(models.Residual))


@pytest.mark.parametrize("factory", [partial(models.make_conv, 3, 3), models.make_sequential_root])
@pytest.mark.parametrize("seed", range(8))
def test_untrained_model_passes_check(factory, seed):
    assert inject(models.build_seeded(factory, seed)).io == ModelIO((0, 1), (0, 1), multiple_of=1)
