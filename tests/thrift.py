"""Spends memory to save processor time. pyproject.toml loads this plugin first, before torch or an engine is imported.

By default a seventh of the tests' time in Python goes to the collector, which walks through all that was imported.
"""

import ctypes
import gc

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3

gc.set_threshold(200_000, 20, 100)
# Otherwise glibc gives each large tensor fresh pages, and hands them back when it is freed.
for _option, _bytes in ((M_TRIM_THRESHOLD, 512 << 20), (M_TOP_PAD, 16 << 20), (M_MMAP_THRESHOLD, 32 << 20)):
    ctypes.CDLL(None).mallopt(_option, _bytes)
