import models
import pytest
from helpers import make_hazy_batch
from torch import nn

from drn_adapter import ConfigurationError, find_layers, inject


@pytest.mark.parametrize("multiple", [16, 64, 256])
def test_channel_axis_is_found_with_internal_padding(multiple):
    assert [layer.channels for layer in find_layers(models.InternalPadding(multiple))] == [32, 32, 3, 3]


def test_channel_axis_is_found_for_fixed_size_features():
    model = models.PooledMap()
    model.mid = nn.Sequential(nn.AdaptiveAvgPool2d((8, 12)), models.make_conv(8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    assert {layer.channels for layer in find_layers(model) if layer.name.startswith("mid")} == {8}


def test_channel_axis_is_found_with_example_of_any_size():
    assert inject(models.ChannelsLast(), ["mid"], example=make_hazy_batch(1, 64, 96)).blocks[0].bias.shape == (8,)


def test_shared_layer_gets_one_block_per_channel_count():
    adapted = inject(models.SharedLayer(), ["mid"])
    assert adapted.layers == ["mid", "@output"]
    assert [len(block.bias) for block in adapted.blocks[:-1]] == [8, 12]


def test_find_layers_lists_only_usable_layers():
    layers = find_layers(models.UnusableLayers(), example=make_hazy_batch(2, 32, 48))
    assert [(layer.name, layer.shape, layer.calls) for layer in layers] == [
        ("first", (2, 8, 32, 48), 1),
        ("mid", (2, 8, 32, 48), 1),
        ("last", (2, 3, 32, 48), 1),
        ("@output", (2, 3, 32, 48), 1),
    ]


def test_find_layers_marks_layers_that_inject_selects():
    model = models.UnusableLayers()
    selected = [layer.name for layer in find_layers(model, recipe="paper") if layer.picked]
    assert selected == inject(model, recipe="paper").layers


def test_glob_pattern_matches_layers():
    assert inject(models.SequentialLayer(), ["mid.*"]).layers == ["mid.0", "mid.1", "mid.2", "@output"]


def test_wrapper_prefix_is_stripped_from_layer_name():
    assert inject(nn.DataParallel(models.Plain()), ["module.mid"]).layers == ["mid", "@output"]


@pytest.mark.parametrize(
    ("layers", "pattern"),
    [
        (["frist"], "'frist'.*'first'"),
        ([], r"\[\]"),
        (["unused"], "'unused'.*called"),
        (["flatten"], "'flatten'.*channels"),
        (["detached"], "'detached'.*gradient"),
    ],
)
def test_invalid_layers_are_rejected(layers, pattern):
    with pytest.raises(ConfigurationError, match=pattern) as error:
        inject(models.build_seeded(models.UnusableLayers), layers)
    assert error.value.parameters == ("layers",)
