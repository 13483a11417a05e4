"""Cases of `linear` with stages, and with several weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.integers import align
from ..core.plan import Plan
from ..ops.matmul.activation import rows_of_a_column
from ..ops.matmul.norm import Norm
from ..reference.linear_layer import (
    can_quantise,
    dequantise_weight,
    multiplied_tokens,
    quantises_at,
    staged_tokens,
)
from ..reference.stages import activated
from ..weights.schemes import SCHEMES, Scheme
from ..weights.weight import Weight
from .cases import Case, Device, Samples, Sizes
from .checker import Core, Guarded, Mismatch, check, core_for
from .inputs import Random
from .weights import draw_weight

# The allowance where a value on the edge between two 16-bit numbers may have gone either way before the last step.
AFTER_ROUNDING: Core = "tf32"


@dataclass
class StagedCase(Case):
    x: Tensor
    weights: list[Weight]
    results: list[Guarded]
    norm: Norm | None = None  # without its outputs
    norm_outputs: dict[str, Guarded] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    call: str = "linear"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        outputs: dict[str, Any] = {name: each.tensor for name, each in self.norm_outputs.items()}
        norm = self.norm and replace(self.norm, **outputs)
        return (self.x, self.weights), self.options | {"norm": norm, "out": [each.tensor for each in self.results]}

    def outputs(self) -> list[Tensor]:
        return [each.tensor for each in (*self.results, *self.norm_outputs.values())]

    def _tokens(self) -> Tensor:
        """Checks what the norm wrote. If that includes the tokens, the products are held to those."""
        tokens = staged_tokens(
            self.x, self.norm, self.options.get("input_activation"), self.options.get("swiglu_limit")
        )
        if (summed := self.norm_outputs.get("residual_out")) and self.norm:
            assert self.norm.residual is not None
            if not torch.equal(summed.tensor, self.x + self.norm.residual):
                raise Mismatch("norm.residual_out is not the rounded sum")
        if not (written := self.norm_outputs.get("out")):
            return tokens
        info = torch.finfo(tokens.dtype)
        steps = (written.tensor.double() - tokens).abs() / (tokens.double().abs().clamp(min=info.tiny) * info.eps)
        if not (steps <= 1).all() or steps.count_nonzero() > 2 + steps.numel() // 500:
            raise Mismatch(
                f"norm.out is off in {int(steps.count_nonzero())} elements, by up to {steps.max():.3g} steps"
            )
        return written.tensor

    def _check_product(self, at: int, tokens: Tensor, core: Core | None) -> float:
        weight, out, activation = self.weights[at], self.results[at].tensor, self.options.get("activation")
        quantises = quantises_at(tokens, weight, self.options.get("quantize_input"))
        x, real = multiplied_tokens(tokens, weight, quantises), dequantise_weight(weight)
        exact, magnitude = x @ real.T, x.abs() @ real.abs_().T
        if biases := self.options.get("bias"):
            exact, magnitude = exact + biases[at].to(out.dtype), magnitude + biases[at].abs()
        if activation:
            # Each activation's slopes are under 1.2 times one more than the sum of its inputs' sizes, or twice that.
            shape = (len(x), -1, 2) if activation == "swigluoai" else (len(x), rows_of_a_column(activation), -1)
            sizes, magnitude = (each.view(shape).sum(shape.index(-1) % 2 + 1) for each in (exact.abs(), magnitude))
            exact = activated(exact, activation, self.options.get("swiglu_limit"))
            magnitude = 2 * (sizes + 1) * magnitude
        is_staged = self.norm is not None or "input_activation" in self.options
        is_rounded = (is_staged and "out" not in self.norm_outputs) or (activation and quantises)
        core = AFTER_ROUNDING if is_rounded else core or core_for(out.device, fp8=can_quantise(weight))
        return check(out, exact, magnitude, core)

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        for each in (*self.results, *self.norm_outputs.values()):
            each.check()
        tokens = self._tokens()
        return max(self._check_product(at, tokens, core) for at in range(len(self.weights)))


def staged(
    m: int,
    k: int,
    layers: Sequence[tuple[int, Scheme]],
    device: Device,
    *,
    norm: Sequence[str] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    bias: torch.dtype | None = None,
    seed: int = 0,
    **options: Any,
) -> StagedCase:
    """`layers` has each weight's N and scheme. `options` go to the call.

    `norm` lists what the norm has beside its weight: any of "residual", "residual_out", "out", "offset" and "float32".
    """
    random, rows_each = Random(device, seed), rows_of_a_column(options.get("activation"))
    x = random.normal((m, k * rows_of_a_column(options.get("input_activation"))), dtype)
    drawn = [(draw_weight(random, (n, k), form), form) for n, form in layers]
    weights = [each if isinstance(each, Weight) else form.weight(each) for each, form in drawn]
    if bias:
        options["bias"] = [random.normal((n,), bias) for n, _ in layers]
    case = StagedCase(x, weights, [Guarded((m, n // rows_each), dtype, device) for n, _ in layers], options=options)
    if norm is not None:
        factors = random.normal((k,), torch.float32 if "float32" in norm else dtype)
        residual = 3 * random.normal((m, k), dtype) if "residual" in norm else None
        case.norm = Norm(factors, 0.25, offset=float("offset" in norm), residual=residual)
        case.norm_outputs = {name: Guarded((m, k), dtype, device) for name in ("residual_out", "out") if name in norm}
    return case


def samples(sizes: Sizes) -> Samples:
    n, k, fp8 = align(sizes.n, 16), align(sizes.k, 32), SCHEMES["fp8"]
    both, norm = [(n, fp8), (24, SCHEMES["bf16"])], ("residual", "residual_out", "out")
    return {
        "linear, a norm and two weights": partial(staged, 1, k, both, norm=norm),
        "linear, a norm, a quantiser and a gate": partial(
            staged, sizes.many_rows, k, [(n, fp8)], norm=norm, activation="silu", quantize_input=True
        ),
    }
