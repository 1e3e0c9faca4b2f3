"""The base model of the adapters in fixtures/. Their fingerprints depend on it, so it must never change."""

from torch import nn


class Plain(nn.Module):
    """A fixed contrast stretch plus a small learned residual."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=1)
        self.mid = nn.Conv2d(4, 4, 3, padding=1)
        self.last = nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, x):
        return 1.2 * x - 0.17 + 0.1 * self.last(self.mid(self.first(x)).relu())
