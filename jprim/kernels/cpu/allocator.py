"""A setting of glibc's allocator, for those who would rather keep memory than fault it in again."""

import ctypes
import platform

# `M_TRIM_THRESHOLD`, `M_MMAP_MAX` and `M_ARENA_MAX` in malloc.h, each with its value.
_SETTINGS = {-1: 2**31 - 1, -4: 0, -8: 1}


def keep_freed_memory() -> bool:
    """Has the whole process reuse the memory that it frees, and not hand it back to the system.

    XLA otherwise maps and faults in its temporaries on every step. Call this first in a program,
    before JAX starts its threads. The heap may grow to ten times a step's temporaries. Returns
    whether it could be done, which needs glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return all(mallopt(name, value) for name, value in _SETTINGS.items())
