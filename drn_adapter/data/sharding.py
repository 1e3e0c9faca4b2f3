"""Split a data set among the processes of a distributed run."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """The part of a data set that one process reads. The default is the entire data set."""

    rank: int = 0
    world_size: int = 1

    def select_items[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Select every `world_size`-th item, starting at index `rank`.

        Args:
            items: The items of all ranks, in the same order on each.

        Yields:
            This rank's items. With fewer items than ranks, items are reused so that every rank gets one.
        """
        iterator = iter(items)
        first_items = list(itertools.islice(iterator, self.world_size))
        if first_items:
            yield first_items[self.rank % len(first_items)]
            yield from itertools.islice(iterator, self.rank, None, self.world_size)
