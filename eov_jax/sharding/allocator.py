"""The host allocator's settings, for programs that compute on the CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from glibc's malloc.h
_LARGEST_KEPT = 2**30  # a larger block is seldom found again in one piece, and would be held twice
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """glibc returns each step's buffers to the kernel, and the next step then faults them in again.

    This changes the whole process, so only the command line calls it, before any thread starts.
    """
    if _LIBC:
        _LIBC.mallopt(_TRIM_THRESHOLD, _LARGEST_KEPT)
        _LIBC.mallopt(_ARENA_MAX, 1)
        if not _LIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # older releases stop at 32 MiB
            _LIBC.mallopt(_MMAP_MAX, 0)


def release_freed_memory() -> None:
    """For after work whose buffers the steps will not reuse."""
    if _LIBC:
        _LIBC.malloc_trim(0)
