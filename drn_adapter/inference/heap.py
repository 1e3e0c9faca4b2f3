"""Limit the resident memory that a model's freed activations keep under glibc."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from drn_adapter.threads import THREAD_NAME_PREFIX

TRIM_INTERVAL_SECONDS = 0.1


@contextmanager
def trim_heap_periodically() -> Iterator[None]:
    """Return free heap pages to the system while the block runs. Unlike `mallopt`, this changes no setting.

    glibc often fails to reuse the aligned blocks of tensors under 32 MB, which can double a forward pass's memory.
    """
    finished = threading.Event()

    def trim_until_finished() -> None:
        while platform.libc_ver()[0] == "glibc" and not finished.wait(TRIM_INTERVAL_SECONDS):
            ctypes.CDLL(None).malloc_trim(0)

    # An executor would refuse the task once the main thread has exited.
    thread = threading.Thread(target=trim_until_finished, name=f"{THREAD_NAME_PREFIX}-heap")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
