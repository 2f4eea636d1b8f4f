"""Reduces the time that a process spends in page faults and in Python's garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_GC_THRESHOLD = 50_000


def configure_malloc() -> None:
    """Keep freed tensors in the heap. By default glibc unmaps them, and the next tensor's pages fault in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 256), (_M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


@contextmanager
def suspend_gc() -> Iterator[None]:
    """For imports and model loading, whose millions of long-lived objects the collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move the new objects to the oldest generation, where they stay collectable
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """At Python's default threshold, scanning a driver's buffered rows takes twice as long as unpickling them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
