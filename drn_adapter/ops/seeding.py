"""Scoped seeding of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seed_rngs(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their state on exit.

    Args:
        seed: The seed of every generator. A user's model or loader may sample from any of them.
        device: A CUDA device whose generator is included. Other devices are ignored.
    """
    cuda_devices = [device] if device is not None and device.type == "cuda" else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=cuda_devices):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for cuda_device in cuda_devices:
                torch.cuda.default_generators[cuda_device.index].manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
