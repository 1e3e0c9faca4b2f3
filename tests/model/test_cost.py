import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from drn_adapter.model.cost import OUTPUT_ELEMENT_COST, CostCounter


def test_cost_is_flop_count_of_torch_plus_cost_of_outputs():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, 8, 5, groups=4), nn.ConvTranspose2d(8, 6, 2, 2), nn.Linear(22, 5)
    )
    with FlopCounterMode(display=False) as flop_counter, CostCounter() as counter:
        F.conv2d(input=model(torch.rand(1, 3, 40, 32)), weight=torch.rand(4, 6, 1, 1))
    element_count = 8 * 19 * 15 + 8 * 15 * 11 + 6 * 30 * 22 + 6 * 30 * 5 + 4 * 30 * 5
    assert counter.cost == flop_counter.get_total_flops() + OUTPUT_ELEMENT_COST * element_count
