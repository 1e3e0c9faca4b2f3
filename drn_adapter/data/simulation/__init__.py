"""The haze simulator: pairs of hazy and target images, from haze-free photos with depth."""

from drn_adapter.data.simulation.simulator import SimulatedBatch, simulate_haze

__all__ = ["SimulatedBatch", "simulate_haze"]
