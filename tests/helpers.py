import json
import shutil
from functools import cache, partial

import skimage.data
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import drn_adapter
from drn_adapter.adapter.serialization import compute_tensor_checksum
from drn_adapter.media.image import pil_to_tensor, tensor_to_pil
from drn_adapter.methods.paper.method import PaperMethod
from drn_adapter.ops.synthetic import add_haze, generate_scene

BROWSER_PATH = shutil.which("chromium") or shutil.which("google-chrome")
train_adapter = partial(drn_adapter.adapt, steps=2, save_to=None, progress=False)
SMALL_PAPER_RECIPE = drn_adapter.Recipe.named("paper", crop=32, batch_size=2)


def make_clear_batch(count=2, height=64, width=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([generate_scene(height, width, generator) for _ in range(count)])


def make_hazy_batch(*args, **kwargs):
    return add_haze(make_clear_batch(*args, **kwargs), 0.4, 0.75)


@cache
def _load_sample_image(name, size):
    image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    return pil_to_tensor(ImageOps.fit(image, (size, size))) / 255


def load_sample_batch(names, size=128):
    """Return scikit-image's bundled haze-free photographs as N x 3 x `size` x `size` RGB in [0, 1]."""
    return torch.stack([_load_sample_image(name, size) for name in names])


def compute_mse(images, target):
    return (images.clamp(0, 1) - target).square().mean().item()


def make_pil_image(height=40, width=56, seed=0):
    return tensor_to_pil(make_hazy_batch(1, height, width, seed)[0])


@torch.no_grad()
def perturb_block_weights(adapted):
    """Modify the blocks in place, as a fast substitute for training. The pretrained networks keep their weights."""
    generator = torch.Generator().manual_seed(1)
    for block in adapted.blocks:
        for weight in block.parameters(recurse=False):
            weight += 0.03 * torch.randn(weight.shape, generator=generator).to(weight)
        if block.is_output_block:
            block.weight += 0.5
    return adapted


def collect_training_samples(model, loader, epochs=1, **options):
    """Return the samples passed to `Method.prepare` during a run with batch size 1."""
    samples = []

    class RecordingMethod(PaperMethod):
        def prepare(self, sample):
            samples.append(sample)
            return super().prepare(sample)

    recipe = drn_adapter.Recipe.named("paper", crop=16, batch_size=1, phase=0, min_steps=0, epochs=epochs)
    train_adapter(model, loader, recipe=recipe, method=RecordingMethod, steps=None, **options)
    return samples


def have_equal_weights(first, second):
    actual = first.state_dict()
    expected = second.state_dict()
    return actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in actual)


def rewrite_adapter_file(path, modify):
    """Apply `modify(header, tensors)` to a copy of the file, and update its checksum."""
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["drn_adapter"])
    tensors = load_file(path)
    modify(header, tensors)
    if header.get("checksum"):
        header["checksum"] = compute_tensor_checksum(tensors)
    save_file(tensors, "modified.safetensors", {"drn_adapter": json.dumps(header)})
    return "modified.safetensors"


def run_onnx(path, images):
    import onnxruntime

    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"hazy": images.numpy()})[0])
