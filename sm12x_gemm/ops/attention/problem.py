"""The sparse attention problem, its key layouts and its limits."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from ...core.problem import Problem

VALUE_DIM = 512
MAX_ROWS, MAX_HEADS, MAX_WIDTH = 1 << 20, 128, 1 << 22
MAX_SLOTS = 1 << 31  # an int32 index reaches no further

# v32: the FP8 cache of DeepSeek V3.2 and GLM-5, whose keys may lack the rotary part. v4, v41: DeepSeek V4's and V4.1's.
Layout = Literal["v32", "v4", "v41", "bf16"]
DIMS = (512, 576)
OUTPUTS = (128, 256)  # the rows that a head's value weight may have


class KeyFormat(NamedTuple):
    layout: Layout
    dim: int
    bytes: int  # the last dimension of the cache


# The FP8 caches, by the values of `kv_format`.
KEY_FORMATS = {
    "V32": KeyFormat("v32", 576, 656),
    "V32_NO_ROPE": KeyFormat("v32", 512, 528),
    "V4": KeyFormat("v4", 512, 584),
    "V41": KeyFormat("v41", 512, 528),
}


def format_name(layout: Layout, dim: int) -> str | None:
    """None if these are not the keys of an FP8 cache."""
    return next((name for name, each in KEY_FORMATS.items() if each[:2] == (layout, dim)), None)


def stored_bytes(layout: Layout, dim: int) -> int:
    """Of a key with its scales."""
    return KEY_FORMATS[name].bytes if (name := format_name(layout, dim)) else 2 * dim


@dataclass(frozen=True, slots=True)
class AttentionProblem(Problem):
    kind: ClassVar[str] = "attention"

    m: int  # rows
    heads: int
    layout: Layout
    dim: int
    width: int = 2048  # of a row's indices, in both caches together
    alignment: int = 16  # of the keys, in bytes
    invariant: bool = False
    logical: bool = False  # indices are positions in a request
    outputs: int = 0  # of each head's value weight, if there is one

    def describe(self) -> str:
        more = " by position" * self.logical + f", projected to {self.outputs}" * bool(self.outputs)
        return f"sparse attention, {self.heads} heads on {self.layout} keys of {self.dim}{more}"

    def requirements(self) -> dict[str, bool]:
        fits_layout = self.dim in DIMS if self.layout == "bf16" else bool(format_name(self.layout, self.dim))
        return {
            f"there must be 1 to {MAX_HEADS} heads": 1 <= self.heads <= MAX_HEADS,
            "keys must have 512 dimensions, or 576 in the v32 and bf16 layouts": fits_layout,
            "keys must be aligned to 8 or 16 bytes": self.alignment in (8, 16),
            f"a value weight must have one of {OUTPUTS} rows a head": self.outputs in (0, *OUTPUTS),
        }

    def for_any_m(self) -> "AttentionProblem":
        return replace(self, m=1, width=2048)

    def batch_invariant(self) -> "AttentionProblem":
        return replace(self, invariant=True)
