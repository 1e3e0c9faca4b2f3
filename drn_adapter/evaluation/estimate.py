"""The pseudo-reference for evaluation without ground truth. It does not depend on the adapter."""

import functools

import torch
from torch import Tensor

from drn_adapter.blocks.haze.block import HazeBlock


@torch.no_grad()
def estimate_clear_image(hazy: Tensor, base_output: Tensor) -> Tensor:
    """Run the shipped output block with no context. It stays close to a base output that it trusts.

    Args:
        hazy: The input, 1 x 3 x H x W RGB in [0, 1] on the CPU.
        base_output: The base model's output, of the same shape and range.

    Returns:
        The pseudo-reference, 1 x 3 x H x W RGB in [0, 1].
    """
    estimate: Tensor = _load_block()(base_output, hazy)
    return estimate


@functools.cache
def _load_block() -> HazeBlock:
    block = HazeBlock.load_pretrained()
    torch.nn.init.ones_(block.weight)
    return block
