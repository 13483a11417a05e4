"""Cases of the linear layer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..base.integers import align
from ..core.plan import Plan
from ..reference.linear_layer import can_quantise, multiplied_tokens, quantises_at
from ..weights.schemes import Scheme
from ..weights.weight import Weight
from .cases import Case, Device, Samples, Sizes, covering
from .checker import Core, Guarded, Mismatch, check, core_for
from .inputs import Random
from .weights import INTEGER_FORMATS, WEIGHT_FORMATS, draw_weight


@dataclass
class LinearCase(Case):
    x: Tensor
    weight: Any  # a Weight, or values and then any scales and global scale
    output: Guarded
    options: dict[str, Any] = field(default_factory=dict)
    call: str = "linear"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(self.weight, Weight):
            return (self.x, self.weight), self.options | {"out": self.output.tensor}
        global_scale = {"global_scale": self.weight[2]} if len(self.weight) == 3 else {}
        return (self.x, *self.weight[:2]), self.options | global_scale | {"out": self.output.tensor}

    def outputs(self) -> list[Tensor]:
        return [self.output.tensor]

    def _check_rows(self, rows: Tensor | slice, core: Core) -> float:
        out, quantises = self.output.tensor[rows], quantises_at(self.x, self.weight, self.options.get("quantize_input"))
        x = multiplied_tokens(self.x[rows], self.weight, quantises)
        weight = reference.dequantise_weight(self.weight)
        exact, magnitude = x @ weight.T, x.abs() @ weight.abs_().T
        if (bias := self.options.get("bias")) is not None:
            exact, magnitude = exact + bias.to(out.dtype), magnitude + bias.abs()
        self.output.check()
        return check(out, exact, magnitude, core)

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        return self._check_rows(slice(None), core or core_for(self.x.device, plan, fp8=can_quantise(self.weight)))

    def check_quickly(self, core: Core | None = None) -> None:
        self._check_rows(covering(len(self.x), self.x.device), core or core_for(self.x.device))
        if not self.output.tensor.isfinite().all():
            raise Mismatch("some rows were not written in full")


def linear(
    m: int,
    n: int,
    k: int,
    device: Device,
    form: Scheme = WEIGHT_FORMATS["fp8"],
    *,
    dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = None,
    bias: torch.dtype | None = None,
    gap: int = 0,
    seed: int = 0,
    **options: Any,
) -> LinearCase:
    """`bias` is the type of one to add. `options` go to the call."""
    random = Random(device, seed)
    x, weight = random.normal((m, k), dtype), draw_weight(random, (n, k), form)
    if bias:
        options["bias"] = random.normal((n,), bias)
    return LinearCase(x, weight, Guarded((m, n), out_dtype or dtype, device, gap), options)


def samples(sizes: Sizes) -> Samples:
    made: Samples = {}
    for rows in (sizes.few_rows, sizes.many_rows):
        for name in ("fp8", "nvfp4"):
            made[f"linear, {rows} rows, {name}"] = partial(linear, rows, sizes.n, sizes.k, form=WEIGHT_FORMATS[name])
        made[f"linear, {rows} rows, int4"] = partial(
            linear, rows, sizes.n, align(sizes.k, 32), form=INTEGER_FORMATS["int4-32-zeros"]
        )
    shape = sizes.many_rows, sizes.n, align(sizes.k, 64)
    made["linear, quantised to NVFP4"] = partial(linear, *shape, form=WEIGHT_FORMATS["nvfp4"], quantize_input=True)
    made["linear, quantised by row"] = partial(linear, *shape, form=WEIGHT_FORMATS["fp8-rows"], quantize_input=True)
    # So few rows of a weight with so long a K are cut into parts.
    made["linear, long rows"] = partial(linear, 24, 8, 16384, form=WEIGHT_FORMATS["nvfp4"])
    # One row of a weight with a short K goes straight to registers.
    made["linear, short rows"] = partial(linear, 1, sizes.n, 352)
    return made
