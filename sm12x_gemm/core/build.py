"""Source to machine code, through the disk cache."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import platformdirs
from tqdm import tqdm

from ..base import log
from ..base.environment import environment
from ..jit import nvrtc
from ..jit.cache import Entry, write_atomically
from ..jit.source import Source

# Several times what NVRTC takes for the largest kernel.
MEMORY_PER_JOB = 512 << 20
MAX_DEFAULT_JOBS = 16

Outcome = Literal["cached", "compiled", "unsaved"]


class CacheMissError(RuntimeError):
    """A kernel is not in the cache, and compiling is switched off."""


@dataclass(frozen=True, slots=True)
class Counts:
    compiled: int
    cached: int
    unsaved: int = 0  # those among `compiled` that the cache would not take


def cache_dir() -> Path | None:
    """None for a user with no home who has not named one."""
    if named := environment().cache_dir:
        return named
    with suppress(RuntimeError):
        if (default := platformdirs.user_cache_path("sm12x_gemm")).is_absolute():
            return default
    return None


def required_cache_dir() -> Path:
    if (root := cache_dir()) is None:
        raise ValueError("there is no home folder to hold the cache. Set SM12X_GEMM_CACHE_DIR.")
    return root


@cache
def _warn_unsaved(reason: str) -> None:
    warnings.warn(
        f"sm12x_gemm cannot save kernels, so each process compiles its own: {reason}. "
        "Set SM12X_GEMM_CACHE_DIR to a folder that you can write to.",
        stacklevel=2,
    )


def _fill(entry: Entry | None, compute: Callable[[], bytes]) -> tuple[bytes, Outcome]:
    """After a miss: lock, look again, and only then compute."""
    if entry is None:
        _warn_unsaved("there is no home folder")
        return compute(), "unsaved"
    with entry.locked():
        if (data := entry.read()) is not None:
            return data, "cached"
        data = compute()
        try:
            entry.write(data)
        except OSError as error:
            _warn_unsaved(f"{cache_dir()}: {error.strerror}")
            return data, "unsaved"
    return data, "compiled"


def _entry(source: Source, major: int) -> Entry | None:
    if (root := cache_dir()) is None:
        return None
    folder = root / source.arch / source.folder
    return Entry.of(folder, f"{source.entry}-cuda{major}", ".cubin", source.arch, source.text, nvrtc.OPTIONS, major)


def cached(source: Source) -> bytes | None:
    """The stored cubin, of any CUDA version that the driver loads: the cache may come from a machine with none."""
    for major in nvrtc.loadable_majors(source.arch):
        if (entry := _entry(source, major)) and (image := entry.read()):
            return image
    return None


def _compile(source: Source) -> tuple[bytes, Outcome]:
    compiler = nvrtc.compiler_for(source.arch)
    entry = _entry(source, compiler.major)

    def compute() -> bytes:
        where = "The source could not be saved."
        if entry:
            with suppress(OSError):
                write_atomically(path := entry.path.with_suffix(".cu"), source.text.encode())
                where = f"Source: {path}"
        start = time.perf_counter()
        try:
            image = compiler.compile(source)
        except nvrtc.NvrtcError as error:
            raise nvrtc.NvrtcError(f"{error}\n{where}") from None
        seconds = time.perf_counter() - start
        log.debug("compiled %s for %s in %.2f s with %s. %s", source.entry, source.arch, seconds, compiler, where)
        return image

    return _fill(entry, compute)


def cubin(source: Source) -> bytes:
    if image := cached(source):
        return image
    if environment().no_compile:
        raise CacheMissError(
            f"{source.entry} ({source.arch}/{source.folder}) is not in the cache at {cache_dir()}, and "
            "SM12X_GEMM_NO_COMPILE is set. Build it with `sm12x-gemm prewarm --model PATH --tp N`, or run once with "
            "SM12X_GEMM_RECORD=FILE and then `sm12x-gemm prewarm --manifest FILE`."
        )
    return _compile(source)[0]


def kept(name: str, arch: str, identity: str, compute: Callable[[], bytes]) -> bytes:
    """A small record, computed once for each `identity` and exact version of the compiler."""
    version, root = nvrtc.compiler_for(arch).version, cache_dir()
    entry = Entry.of(root / arch / "records", name, ".record", arch, identity, version) if root else None
    if entry and (data := entry.read()) is not None:
        return data
    return _fill(entry, compute)[0]


def _free_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) << 10
    # A container's limit, which /proc/meminfo does not show. It reads "max" where there is none.
    with suppress(OSError, ValueError):
        limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        free = min(free, limit - used)
    return free


def default_jobs() -> int:
    """One for each core, within half of the free memory: on GB10 the model's weights are in that memory too."""
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // 2 // MEMORY_PER_JOB, MAX_DEFAULT_JOBS))


def build_all(sources: Iterable[Source], jobs: int | None = None, progress: bool = False) -> Counts:
    """Puts each distinct source in the cache. It is asked for by name, so SM12X_GEMM_NO_COMPILE does not stop it."""
    distinct = list(dict.fromkeys(sources))
    missing = [source for source in distinct if not cached(source)]
    with ThreadPoolExecutor(jobs or default_jobs()) as pool:
        results = pool.map(lambda source: _compile(source)[1], missing)
        # disable=None draws the bar only on a terminal.
        hidden = None if progress and missing else True
        outcomes = Counter(tqdm(results, "compiling", len(missing), leave=False, unit="kernel", disable=hidden))
    compiled = outcomes["compiled"] + outcomes["unsaved"]
    return Counts(compiled, len(distinct) - compiled, outcomes["unsaved"])
