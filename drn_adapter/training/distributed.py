"""The process group of a distributed run, such as one that `torchrun` starts."""

from __future__ import annotations

import atexit
import logging
import os
import time
from dataclasses import dataclass

import torch
from torch import distributed

from drn_adapter.data.sharding import Shard

logger = logging.getLogger("drn_adapter")

RENDEZVOUS_TIMEOUT_SECONDS = 15.0
RENDEZVOUS_POLL_INTERVAL_SECONDS = 0.02
RENDEZVOUS_ROUND_KEY = "drn_adapter/round"


@dataclass(frozen=True)
class DistributedContext(Shard):
    """The rank and the world size of this process. The default is a single process."""

    @classmethod
    def initialize(cls, device: torch.device) -> DistributedContext:
        """Join the default process group, and create it first if the environment defines one.

        Args:
            device: The model's device, which determines the backend.

        Returns:
            The context of this process. It is rank 0 of 1 if there is no group, or if some rank of an existing group
            does not call this method within `RENDEZVOUS_TIMEOUT_SECONDS`.
        """
        if not distributed.is_available():
            return cls()
        if not distributed.is_initialized():
            if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
                return cls()
            if device.type == "cuda":
                torch.cuda.set_device(device)
            distributed.init_process_group(distributed.get_default_backend_for_device(device))
            atexit.register(_destroy_process_group)
        elif not _wait_for_all_ranks():
            logger.warning(
                "Not every rank called adapt within %g s, so rank %d trains alone.",
                RENDEZVOUS_TIMEOUT_SECONDS,
                distributed.get_rank(),
            )
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return rank 0's `value`, which must be picklable, on every rank. Every rank must call this method."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


def _wait_for_all_ranks() -> bool:
    """Return whether all ranks arrive before the timeout. All ranks that wait together get the same result."""
    # Uses the store, because a collective that some rank never enters hangs or breaks the group.
    assert distributed.group.WORLD is not None
    store = distributed.group.WORLD.get_group_store()
    round_index = int(store.compare_set(RENDEZVOUS_ROUND_KEY, "", "0"))
    count_key = f"drn_adapter/{round_index}/count"
    outcome_key = f"drn_adapter/{round_index}/outcome"
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT_SECONDS
    world_size = distributed.get_world_size()
    rank_count = store.add(count_key, 1)
    while rank_count < world_size and time.monotonic() < deadline and not store.check([outcome_key]):
        time.sleep(RENDEZVOUS_POLL_INTERVAL_SECONDS)
        rank_count = store.add(count_key, 0)
    # The first write wins, so the ranks agree on the outcome.
    outcome = store.compare_set(outcome_key, "", "complete" if rank_count == world_size else "timeout")
    store.compare_set(RENDEZVOUS_ROUND_KEY, str(round_index), str(round_index + 1))
    return outcome == b"complete"


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
