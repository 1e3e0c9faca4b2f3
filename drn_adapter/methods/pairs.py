"""Training on pairs of hazy and haze-free images."""

import torch
from torch import Tensor

from drn_adapter.methods.default.method import DefaultMethod

PRIOR_PAIR_COUNT = 2  # The number of pairs that weigh as much as the pretrained block.


class PairsMethod(DefaultMethod):
    """The default method, with ground truth blended into its target.

    The weight of the ground truth grows with the number of pairs, so that a few pairs are not memorized.
    """

    def compute_targets(self, hazy: Tensor, outputs: Tensor, ground_truth: Tensor) -> Tensor:
        return torch.lerp(self.target(hazy, outputs), ground_truth, len(hazy) / (len(hazy) + PRIOR_PAIR_COUNT))
