"""Builds the simulator and rendered kernels with the host's C++ compiler, into a cache of their own."""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
from functools import cache, cached_property
from pathlib import Path

import platformdirs
from filelock import FileLock

from sm12x_gemm.jit.source import render

HERE = Path(__file__).parent
CACHE = platformdirs.user_cache_path("sm12x-gemm-tests")
COMPILER = shlex.split(os.environ.get("CXX", "g++"))
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
# A fortified longjmp refuses to change stacks.
SIMULATOR_FLAGS = ["-O3", "-march=native", "-U_FORTIFY_SOURCE", f"-I{HERE}", "-ldl", "-lrt"]
SIMULATOR_FLAGS += ["-fno-semantic-interposition", "-fno-math-errno"]
CHECKS = "alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent"
KERNEL_FLAGS = ["-O0", "-w", "-fno-exceptions", "-fno-plt", "-nostdlib", f"-fsanitize={CHECKS}", f"-I{HERE}"]
# Line numbers and a message for each check nearly double a build's time, so only a kernel that has faulted gets them.
QUICK_FLAGS, EXPLAINING_FLAGS = ["-fsanitize-undefined-trap-on-error"], ["-g1"]


def _build(name, text, flags, headers=""):
    # The include path is left out of the key, so that checkouts share what is built.
    key = "".join([text, headers, *COMPILER, *FLAGS, *(flag for flag in flags if not flag.startswith("-I"))])
    library = CACHE / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            source, unfinished = library.with_suffix(".cpp"), library.with_suffix(".tmp")
            source.write_text(text, encoding="utf-8")
            done = subprocess.run([*COMPILER, *FLAGS, source, *flags, "-o", unfinished], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{source} does not compile for the host:\n{done.stderr[:6000]}")
            unfinished.replace(library)
    return library


@cache
def _simulator_path():
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    return _build("simulator", (HERE / "simulator.cpp").read_text(), SIMULATOR_FLAGS, headers)


@cache
def simulator():
    # PyDLL keeps the GIL, so launches from several threads take turns.
    library = ctypes.PyDLL(str(_simulator_path()))
    library.host_launch.restype = ctypes.c_char_p
    return library


class Kernel:
    """A rendered kernel, unchanged but for its PTX wrappers."""

    def __init__(self, source, flags=QUICK_FLAGS):
        wrappers = render("common/ptx.cuh")
        if source.text.count(wrappers) != 1:
            raise ValueError(f"{source.entry} must include ptx.cuh exactly once")
        host_wrappers = f'#define HOST_SM12X {int(source.arch.startswith("sm_12"))}\n#include "ptx.h"\n'
        self.source, self.name = source, source.entry
        self.text = f"{source.text.replace(wrappers, host_wrappers)}\nHOST_ENTRY({source.entry})\n"
        self.path = _build(self.name, self.text, [*KERNEL_FLAGS, *flags, str(_simulator_path())])
        library = ctypes.CDLL(str(self.path))
        self.entry = ctypes.cast(library.host_entry, ctypes.c_void_p)
        self.params_bytes, self.params_alignment = (ctypes.c_int * 2).in_dll(library, "host_params_layout")

    @cached_property
    def explaining(self):
        """The same kernel, built to say which check failed and where."""
        return Kernel(self.source, EXPLAINING_FLAGS)

    def explain(self, report):
        """Replaces the code offsets in a report of the simulator's with the kernel's source lines."""
        lines = self.text.split("\n")

        def quote(match):
            command = ["addr2line", "-i", "-e", self.path, *match[0].replace("@", "").split()]
            places = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            numbers = [int(number) for number in re.findall(r"\.cpp:(\d+)", places)]
            return "".join(f"\n    {n}: {lines[n - 1].strip()}" for n in numbers if 0 < n < len(lines) - 1)

        return f"{self.name}: {re.sub(r'( @[0-9a-f]+)+', quote, report)}\nin {self.path.with_suffix('.cpp')}"


kernel_for = cache(Kernel)
