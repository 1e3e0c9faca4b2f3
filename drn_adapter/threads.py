"""The library's worker threads, named so that they can be told apart from other threads, which may use a GPU."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tqdm import TMonitor

THREAD_NAME_PREFIX = "drn-adapter"
BACKGROUND_NICENESS = 10

_unfinished_tasks: set[Future[Any]] = set()


def create_io_executor() -> ThreadPoolExecutor:
    """Return an executor with one thread, whose tasks must not use a GPU."""
    return ThreadPoolExecutor(1, f"{THREAD_NAME_PREFIX}-io")


def submit_background_task[Result](task: Callable[[], Result]) -> Future[Result]:
    """Run `task`, which may use a GPU, on the one low-priority thread of the process."""
    future = _get_background_executor(os.getpid()).submit(task)
    _unfinished_tasks.add(future)
    future.add_done_callback(_unfinished_tasks.discard)
    return future


def is_only_gpu_thread() -> bool:
    """Return whether no background task is unfinished, and all other threads are the library's or a progress bar's."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    are_known = all(thread.name.startswith(THREAD_NAME_PREFIX) or isinstance(thread, TMonitor) for thread in others)
    return are_known and not _unfinished_tasks


@functools.cache
def _get_background_executor(process_id: int) -> ThreadPoolExecutor:
    """A forked process needs an executor of its own, since it inherits no thread."""
    return ThreadPoolExecutor(1, f"{THREAD_NAME_PREFIX}-background-{process_id}", _lower_thread_priority)


def _lower_thread_priority() -> None:
    """This applies to the threads that it starts too. Only on Linux is niceness a property of a thread."""
    if sys.platform == "linux":
        os.nice(BACKGROUND_NICENESS)
