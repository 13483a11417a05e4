"""What all cases share. Each operation has a module NAME_cases.py, whose `samples` are its standard cases."""

import copy
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import sm12x_gemm

from ..base.encoding import FP4, FP8
from ..core.plan import Plan
from .checker import Core, as_bits

Device = torch.device | str
Self = TypeVar("Self", bound="Case")


class Case:
    """A call with its random arguments, ready to run and to check. Any field may be changed before `run`."""

    call: str  # the function's name in the library
    result: Any = None  # what the last run returned

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those given by position, and those by keyword."""
        raise NotImplementedError

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        """Raises Mismatch unless the last run was right. Returns the largest share of the allowed error that it used.

        The allowance is that of `core`, or else of the core that `plan` uses, or else the largest on this device.
        """
        raise NotImplementedError

    def check_quickly(self, core: Core | None = None) -> None:
        """The benchmark's check. It may sample a large result, and lets a library write where no result belongs."""
        self.check(core=core)

    def outputs(self) -> list[Tensor]:
        """What the last run wrote."""
        return tree_leaves(self.result)

    def inputs(self) -> list[Tensor]:
        """The tensors that the call only reads. The case must have run."""
        written = set(map(id, self.outputs()))
        return [leaf for leaf in tree_leaves(self.arguments()) if isinstance(leaf, Tensor) and id(leaf) not in written]

    def bound(self, library: Any = sm12x_gemm) -> Callable[[], Any]:
        positional, keywords = self.arguments()
        return partial(getattr(library, self.call), *positional, **keywords)

    def run(self, library: Any = sm12x_gemm) -> Any:
        self.result = self.bound(library)()
        return self.result

    def clone(self: Self) -> Self:
        """The same call on copies of all tensors, with the same strides."""
        return copy.deepcopy(self)


@dataclass(frozen=True, slots=True)
class Sizes:
    """What samples take their shapes from. By default each block of a large card walks several tiles."""

    n: int = 2112  # N and K end inside a scale block
    k: int = 7136
    few_rows: int = 13
    many_rows: int = 3001
    keys: int = 100_003


# Makers of cases by name. Each takes the device.
Samples = dict[str, Callable[[Device], Case]]


def sampled_operations() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name.removesuffix("_cases") for module in modules if module.name.endswith("_cases")]


def samples(sizes: Sizes, *operations: str) -> Samples:
    """Those of some operations, or of all. The self-test, the benchmark and the tests take theirs from here."""
    offered = [importlib.import_module(f".{name}_cases", __package__) for name in operations or sampled_operations()]
    return {name: make for module in offered for name, make in module.samples(sizes).items()}


def spread(count: int, most: int, device: Device) -> Tensor:
    """The indices below `count`, or `most` of them from first to last. Float64 is too slow on SM12x to check all."""
    chosen = min(count, most)
    return torch.arange(chosen, device=device) * (count - 1) // max(1, chosen - 1)


def covering(count: int, device: Device, tallest: int = 256, step: int = 7) -> Tensor:
    """Some of `count` rows: every position in a tile of up to `tallest` rows, and a row of every later tile.

    `step` is odd and below the height of the smallest tile, so later rows also move through the positions.
    """
    rows = torch.arange(count, device=device)
    return rows[(rows < tallest) | (rows % step == 0) | (rows == count - 1)]


def take(x: Any, dim: int, indices: Tensor) -> Any:
    """index_select for an operand, or a part of one, of any type."""
    if isinstance(x, tuple):
        return tuple(take(part, dim, indices) for part in x)
    return None if x is None else as_bits(x).index_select(dim, indices).view(x.dtype)


def int32(values: Any, device: Device) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def absolute(x: Any) -> Any:
    """An operand, or a part of one, without its signs."""
    if isinstance(x, tuple):
        return tuple(map(absolute, (x[0].view(FP4), *x[1:]) if len(x) == 3 else x))
    if x is None or x.dtype in (torch.int32, torch.float8_e8m0fnu):
        return x
    return (as_bits(x) & (0x77 if x.dtype == FP4 else 0x7F)).view(x.dtype) if x.dtype in (FP4, FP8) else x.abs()
