"""The SM12X_GEMM_* variables, all read here. docs/configuration.md describes them."""

import difflib
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from .gpus import MAX_SMS, Gpu, UnsupportedGpuError, gpu_named

PREFIX = "SM12X_GEMM_"
# What an engine's plugin can take over, beside DeepGEMM's calls.
SHARED_PARTS = ("moe", "linear", "bf16_linear", "attention", "topk", "mhc")
PARTS = (*SHARED_PARTS, "expert_block", "fusion", "mla")  # only vLLM has the last three


@dataclass(frozen=True, slots=True)
class Environment:
    """One field for each variable, named as it is less the prefix."""

    cache_dir: Path | None = None
    no_compile: bool = False
    tuning: Path | None = None
    calibration: Path | None = None
    record: Path | None = None
    batch_invariant: bool = False
    num_sms: int | None = None
    pdl: bool | None = None
    takeover: bool | None = None
    disable: tuple[str, ...] = ()
    log: bool = False
    emulate: Gpu | None = None
    kernel: Literal["stream", "tile"] | None = None
    tile: tuple[int, int] | None = None
    stages: int | None = None
    split: int | None = None

    @property
    def forces_gemm_plans(self) -> bool:
        return bool(self.kernel or self.tile or self.stages or self.split)


def _path(text: str) -> Path:
    # Absolute, so that a later chdir does not move it.
    return Path(os.path.expanduser(text)).absolute()


def _one_of(values: dict[str, object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in values:
            raise ValueError(f"give one of {', '.join(values)}.")
        return values[text.lower()]

    return parse


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?\d{1,9}", text) or not low <= int(text) <= high:
            raise ValueError(f"give a whole number from {low} to {high}.")
        return int(text)

    return parse


def parse_pair(text: str) -> tuple[int, int] | None:
    """The two numbers of "128x64", or None if it is not of that form."""
    match = re.fullmatch(r"\s*(\d{1,12})\s*[x*\N{MULTIPLICATION SIGN}]\s*(\d{1,12})\s*", text, re.IGNORECASE)
    return (int(match[1]), int(match[2])) if match else None


def _tile(text: str) -> tuple[int, int]:
    tile = parse_pair(text)
    if tile is None or any(side % 8 or not 8 <= side <= 256 for side in tile):
        raise ValueError("give MxN, each a multiple of 8 from 8 to 256, as in 128x64.")
    return tile


def _parts(text: str) -> tuple[str, ...]:
    meanings = {part.replace("_", ""): [part] for part in PARTS} | {"all": list(PARTS), "none": []}
    words = re.findall(r"[^\s,;]+", re.sub("[-_]", "", text.lower()))
    if not meanings.keys() >= set(words):
        raise ValueError(f"give all, or some of {', '.join(PARTS)}, with commas between them.")
    return tuple(part for part in PARTS if any(part in meanings[word] for word in words))


_switch = _one_of(dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False))

_PARSERS: dict[str, Callable[[str], Any]] = {
    "CACHE_DIR": _path,
    "NO_COMPILE": _switch,
    "TUNING": _path,
    "CALIBRATION": _path,
    "RECORD": _path,
    "BATCH_INVARIANT": _switch,
    "NUM_SMS": _integer(1, MAX_SMS),
    "PDL": _switch,
    "TAKEOVER": _switch,
    "DISABLE": _parts,
    "LOG": _switch,
    "EMULATE": gpu_named,
    "KERNEL": _one_of({"stream": "stream", "tile": "tile"}),
    "TILE": _tile,
    "STAGES": _integer(1, 16),
    "SPLIT": _integer(1, 16),
}
VARIABLES = tuple(PREFIX + name for name in _PARSERS)
# The clients' own switches, and the values that each takes for on. SGLang sets its own for the workers that it starts.
_INVARIANCE_SWITCHES = {
    "VLLM_BATCH_INVARIANT": ("1",),
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": ("1", "true", "yes", "y", "on"),
}


def unknown_variables() -> list[str]:
    """A sentence for each variable that looks like one of ours and is not."""
    sentences = []
    for name in sorted(os.environ):
        if name.upper().startswith(PREFIX) and name not in VARIABLES:
            (nearest,) = difflib.get_close_matches(name.upper().removeprefix(PREFIX), _PARSERS, n=1, cutoff=0)
            sentences.append(f"{name} is not a setting and has no effect. The nearest is {PREFIX}{nearest}.")
    return sentences


@lru_cache(maxsize=1)
def environment() -> Environment:
    """The variables as they were at first use. An empty one counts as not set."""
    for sentence in unknown_variables():
        warnings.warn(sentence, stacklevel=2)
    values: dict[str, Any] = {}
    if any(os.environ.get(name, "").strip().lower() in on for name, on in _INVARIANCE_SWITCHES.items()):
        values["batch_invariant"] = True
    for name, parse in _PARSERS.items():
        typed = os.environ.get(PREFIX + name, "")
        # `docker run --env-file` passes on quotes and carriage returns.
        if text := re.sub(r"""^(["'])(.*)\1$""", r"\2", typed.strip()):
            try:
                values[name.lower()] = parse(text)
            except (ValueError, UnsupportedGpuError) as error:
                raise ValueError(f"{PREFIX}{name}={typed!r} is not valid: {error}") from None
    return Environment(**values)
