"""The learning rate schedule."""

import pytest

from drn_adapter.training.optimization import compute_learning_rate_factor


@pytest.mark.parametrize(
    ("warmup_fraction", "expected"),
    [
        (0, [1, 0.854, 0.5, 0.146, 0]),
        (0.375, [0.667, 1, 0.905, 0.345, 0]),
        (0.5, [0.5, 1, 1, 0.5, 0]),
        (1, [0.25, 0.5, 0.75, 1, 0]),
    ],
)
def test_schedule_has_linear_warmup_and_cosine_decay(warmup_fraction, expected):
    actual = [compute_learning_rate_factor(step, 4, warmup_fraction) for step in range(5)]
    assert actual == pytest.approx(expected, abs=1e-3)
