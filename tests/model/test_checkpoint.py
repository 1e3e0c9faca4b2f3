"""`load_checkpoint` finds the state dict that fits the model."""

import argparse
import collections
import copy
import datetime
import functools
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from models import Plain, build_seeded
from torch import nn

from drn_adapter import CheckpointError, load_checkpoint

WEIGHTS = build_seeded(Plain, 1).state_dict()
EMA_WEIGHTS = build_seeded(Plain, 2).state_dict()
ONE = torch.ones(1)
both_formats = pytest.mark.parametrize("use_zip", [True, False], ids=["zip", "legacy"])


class Options(dict):
    pass


class TouchesFileOnLoad:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


class Python2OrderedDict:
    def __reduce__(self):
        return collections.OrderedDict, ([[name, tensor] for name, tensor in WEIGHTS.items()],)


class HasExtraState(nn.Linear):
    extra_state = None

    def get_extra_state(self):
        return self.extra_state

    def set_extra_state(self, state):
        self.extra_state = state


def add_prefix(prefix, state_dict):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def save_checkpoint(content, use_zip=True, **options):
    torch.save(content, "weights.pth", _use_new_zipfile_serialization=use_zip, **options)
    return "weights.pth"


def assert_weights_equal(model, expected):
    actual = model.state_dict()
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


LAYOUTS = {
    "plain": WEIGHTS,
    "data parallel": add_prefix("module.", WEIGHTS),
    "compiled": add_prefix("_orig_mod.", WEIGHTS),
    "lightning": {"state_dict": add_prefix("a.net.", WEIGHTS) | {"b.weight": ONE}},
    "training-only keys": WEIGHTS | {"mid.total_ops": ONE, "vgg_loss.weight": ONE, "epoch": 3},
    "in a list": {"networks": [None, (WEIGHTS,)]},
    "equal copies": {"model": WEIGHTS, "best": copy.deepcopy(WEIGHTS)},
    "beside another network": {"discriminator": Plain(width=4).state_dict(), "generator": WEIGHTS},
    "beside an optimizer": {"model": WEIGHTS, "state": {index: {"exp_avg": ONE} for index in range(100)}},
    "parameters": {name: nn.Parameter(tensor) for name, tensor in WEIGHTS.items()},
    "python 2": Python2OrderedDict(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_finds_state_dict(model, layout):
    load_checkpoint(model, save_checkpoint(LAYOUTS[layout]))
    assert_weights_equal(model, WEIGHTS)


@both_formats
@pytest.mark.parametrize("protocol", range(6))
def test_skips_other_objects(model, use_zip, protocol):
    cycle = ([],)
    cycle[0].append(cycle)
    objects = [
        *(Path("data"), argparse.Namespace(rate=1), datetime.date(2020, 1, 1), functools.partial(max, 1), range(3)),
        *(collections.defaultdict(list, a=[1]), collections.deque([0.5], maxlen=20), collections.Counter("ab")),
        *({1, 2}, frozenset([3]), b"\xff", bytearray(2), 1j, 2**100, cycle, {Path("a"): 1, (1, 2): 3, None: 4}),
        *(np.float64(30), np.ones(2), np.random.RandomState(0).get_state()),
        *(torch.device("cpu"), torch.float16, ONE.shape, torch.eye(2).to_sparse(), torch.empty(2, device="meta")),
    ]
    content = Options(hyper_parameters=objects, state_dict=WEIGHTS)
    load_checkpoint(model, save_checkpoint(content, use_zip, pickle_protocol=protocol))
    assert_weights_equal(model, WEIGHTS)


@both_formats
def test_runs_no_pickled_code(model, use_zip):
    load_checkpoint(model, save_checkpoint({"model": WEIGHTS, "hook": TouchesFileOnLoad()}, use_zip))
    assert not Path("executed").exists()


@both_formats
def test_loads_cuda_checkpoint_on_cpu(model, use_zip, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    load_checkpoint(model, save_checkpoint(WEIGHTS, use_zip))
    assert_weights_equal(model, WEIGHTS)


@pytest.mark.parametrize("filename", ["weights.safetensors", "weights.bin"])
def test_detects_safetensors_by_content(model, filename):
    safetensors.torch.save_file(WEIGHTS, filename)
    load_checkpoint(model, filename)
    assert_weights_equal(model, WEIGHTS)


def test_expands_home_directory(model, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    load_checkpoint(model, f"~/{save_checkpoint(WEIGHTS)}")
    assert_weights_equal(model, WEIGHTS)


def test_loads_into_wrapped_model(model):
    load_checkpoint(nn.ModuleDict({"module": model}), save_checkpoint(WEIGHTS))
    assert_weights_equal(model, WEIGHTS)


def test_loads_tied_safetensors():
    source, target = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    safetensors.torch.save_model(source, "tied.safetensors")
    load_checkpoint(target, "tied.safetensors")
    assert_weights_equal(target, source.state_dict())


def test_rejects_tied_safetensors_for_untied_model():
    safetensors.torch.save_model(nn.Sequential(*[nn.Linear(2, 2)] * 2), "tied.safetensors")
    with pytest.raises(CheckpointError, match=r"1\.weight"):
        load_checkpoint(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "tied.safetensors")


def test_loads_batch_norm_without_batch_counter():
    model = nn.BatchNorm2d(1)
    weights = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], ONE)
    load_checkpoint(model, save_checkpoint(weights))
    assert_weights_equal(model, weights | {"num_batches_tracked": torch.tensor(0)})


def test_loads_lazy_module():
    model, weights = nn.LazyLinear(2), nn.Linear(3, 2).state_dict()
    load_checkpoint(model, save_checkpoint(weights))
    assert_weights_equal(model, weights)


def test_loads_extra_state():
    model = HasExtraState(1, 1)
    load_checkpoint(model, save_checkpoint(model.state_dict() | {"_extra_state": {"scales": [1, 2.5]}}))
    assert model.extra_state == {"scales": [1, 2.5]}


AVERAGED_WEIGHTS = torch.optim.swa_utils.AveragedModel(build_seeded(Plain, 2)).state_dict()
ema_layouts = pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"params": WEIGHTS, "params_ema": EMA_WEIGHTS}, "params_ema"),
        ({"model": WEIGHTS, "ema": AVERAGED_WEIGHTS}, "ema"),
        ({"state_dict": add_prefix("net.", WEIGHTS) | add_prefix("ema.", AVERAGED_WEIGHTS)}, "state_dict.ema"),
        (WEIGHTS | {"ema": EMA_WEIGHTS}, "ema"),
    ],
)


@ema_layouts
def test_key_selects_state_dict(model, content, key):
    load_checkpoint(model, save_checkpoint(content), key)
    assert_weights_equal(model, EMA_WEIGHTS)


@ema_layouts
@pytest.mark.parametrize("invalid_key", [None, "absent"])
def test_missing_or_unknown_key_lists_key_paths(model, content, key, invalid_key):
    with pytest.raises(CheckpointError, match=repr(key)) as raised:
        load_checkpoint(model, save_checkpoint(content), invalid_key)
    assert raised.value.parameters == ("key",)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (WEIGHTS | {"ema": EMA_WEIGHTS}, "."),
        ({"best": {"model": WEIGHTS}, "last": {"model": EMA_WEIGHTS}}, "best"),
        ({"model": WEIGHTS, "ema": WEIGHTS}, "ema"),
    ],
    ids=["root", "parent", "second reference"],
)
def test_key_resolves_key_path(model, content, key):
    load_checkpoint(model, save_checkpoint(content), key)
    assert_weights_equal(model, WEIGHTS)


INCOMPATIBLE = {
    "refine.weight": WEIGHTS | {"refine.weight": ONE},
    "last.bias": {name: tensor for name, tensor in WEIGHTS.items() if name != "last.bias"},
    "mid.bias": WEIGHTS | {"mid.bias": ONE},
    "mid.weight": WEIGHTS | {"mid.weight": "text"},
    "first.bias": {"other.weight": ONE},
}


@pytest.mark.parametrize("name", INCOMPATIBLE)
def test_incompatible_state_dict_error_names_key(model, name):
    with pytest.raises(CheckpointError, match=name):
        load_checkpoint(model, save_checkpoint(INCOMPATIBLE[name]))


@pytest.mark.parametrize("content", [*INCOMPATIBLE.values(), {"model": WEIGHTS, "ema": EMA_WEIGHTS}])
def test_failed_load_preserves_weights(model, content):
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError):
        load_checkpoint(model, save_checkpoint(content))
    assert_weights_equal(model, expected)


@both_formats
@pytest.mark.parametrize("content", [Plain(), TouchesFileOnLoad()], ids=["module", "function call"])
def test_pickled_object_error_explains_conversion(model, content, use_zip):
    with pytest.raises(CheckpointError, match=r"state_dict\(\)"):
        load_checkpoint(model, save_checkpoint(content, use_zip))


def test_limits_candidate_count(model):
    with pytest.raises(CheckpointError, match="1000 state dicts"):
        load_checkpoint(model, save_checkpoint([dict(WEIGHTS) for _ in range(1000)]))


def test_search_visits_shared_container_once(model):
    shared = []
    for _ in range(100):
        shared = [shared, shared]
    load_checkpoint(model, save_checkpoint({"history": shared, "model": WEIGHTS}))
    assert_weights_equal(model, WEIGHTS)
