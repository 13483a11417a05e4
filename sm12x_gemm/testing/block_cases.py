"""Cases of the expert block."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.formats import FEW_TOKENS
from ..base.integers import align
from ..core.plan import Plan
from ..ops.expert_block.arguments import Router, SharedExpert
from ..ops.matmul.activation import rows_of_a_column
from ..ops.matmul.norm import Norm
from ..reference import block
from ..reference.expert_layer import quantises_slots
from ..reference.stages import normed
from ..weights.schemes import Scheme
from . import moe_cases
from .cases import Case, Device, Samples, Sizes
from .checker import Core, Guarded, Mismatch
from .inputs import Random
from .weights import WEIGHT_FORMATS, draw_weight

# How far off logits of about 1 may be. A normed token that lies between two 16-bit values may go either way.
LOGIT_ERROR, LOGIT_ERROR_AFTER_A_NORM = 1e-4, 3e-3


@dataclass
class BlockCase(Case):
    x: Tensor
    router: Router
    w13: Any
    w2: Any
    norm: Norm | None  # its residual_out is that of the case
    output: Guarded
    ids: Guarded
    weights: Guarded
    residual_out: Guarded
    options: dict[str, Any] = field(default_factory=dict)
    call: str = "expert_block"

    @property
    def _has_residual(self) -> bool:
        return self.norm is not None and self.norm.residual is not None

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        norm = (
            replace(self.norm, residual_out=self.residual_out.tensor) if self.norm and self._has_residual else self.norm
        )
        outputs = {"topk_ids": self.ids.tensor, "topk_weights": self.weights.tensor, "out": self.output.tensor}
        return (self.x, self.router, self.w13, self.w2), {"norm": norm, **outputs, **self.options}

    def outputs(self) -> list[Tensor]:
        return [
            each.tensor for each in (self.output, self.ids, self.weights, *[self.residual_out] * self._has_residual)
        ]

    def _check_choices(self, tokens: Tensor) -> Tensor:
        """The chosen experts must win if their logits get the benefit of the doubt. Returns their exact weights."""
        ids, logits = self.ids.tensor.long(), block.router_logits(tokens, self.router)
        doubt = LOGIT_ERROR_AFTER_A_NORM if self.norm else LOGIT_ERROR
        is_chosen = (ids[:, :, None] == torch.arange(logits.shape[1], device=ids.device)).any(1)
        wanted = block.chosen_experts(logits + doubt * is_chosen, self.router, self.options.get("token_ids"))
        if (padding := self.options.get("padding")) is not None:
            wanted = wanted.masked_fill(padding[:, None], -1)
        if len(wrong := (ids.sort().values != wanted.sort().values).any(1).nonzero()):
            at = int(wrong[0])
            raise Mismatch(f"token {at} got the experts {ids[at].tolist()}, and not {wanted[at].tolist()}.")
        weights = block.chosen_weights(logits, self.router, ids)
        if len(wrong := (~((self.weights.tensor - weights).abs() <= 2 * doubt * weights.abs())).any(1).nonzero()):
            at = int(wrong[0])
            raise Mismatch(
                f"token {at} got the weights {self.weights.tensor[at].tolist()}, not {weights[at].tolist()}."
            )
        return weights

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        for guarded in (self.output, self.ids, self.weights, self.residual_out):
            guarded.check()
        tokens = self.x
        if self.norm:
            summed = torch.empty_like(self.x)
            tokens = normed(self.x, replace(self.norm, residual_out=summed, out=None))
            if self._has_residual and not torch.equal(self.residual_out.tensor, summed):
                raise Mismatch("the new residual is not x plus the old one.")
        weights, ids = self._check_choices(tokens), self.ids.tensor
        options = {name: value for name, value in self.options.items() if name not in ("token_ids", "decode_only")}
        exact = block.sum_of_experts(tokens, self.w13, self.w2, ids, weights, **options)
        wish = options.get("quantize_input", False)
        quantises = quantises_slots(ids, self.w13, self.w2, options.get("expert_map"), wish)
        quantises |= bool(wish and options.get("shared") and len(tokens) > FEW_TOKENS)
        return moe_cases.compare_tokens(self.output.tensor, exact, quantises)


def _shared_expert(
    random: Random, hidden: int, width: int, form: Scheme, parts: int, gate: Tensor | None
) -> SharedExpert:
    drawn = draw_weight(random, (parts * width, hidden), form, parts), draw_weight(random, (hidden, width), form)
    w13, w2 = (each[0] if form.format.bits == 16 else each for each in drawn)
    return SharedExpert(w13, w2, gate)


def expert_block(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    device: Device,
    form: Scheme = WEIGHT_FORMATS["fp8"],
    *,
    shared_width: int = 0,
    shared_form: Scheme | None = None,
    gated: bool = False,
    norm: bool = False,
    router_dtype: torch.dtype | None = None,
    biases: tuple[str, ...] = (),
    routing: dict[str, Any] | None = None,
    seed: int = 0,
    **options: Any,
) -> BlockCase:
    """`biases` names those that the Router is to have, and `routing` goes to it. `options` go to `testing.moe`.

    `gated` gives the shared expert a gate, and `norm` the block a norm with a residual.
    """
    routed, random = (
        moe_cases.moe(tokens, experts, 1, hidden, width, device, form, seed=seed, **options),
        Random(device, seed + 1),
    )
    x, options = routed.x, routed.options
    everywhere = len(options["expert_map"]) if "expert_map" in options else experts
    weight = (random.normal((everywhere + 1, hidden)) * hidden**-0.5).to(router_dtype or x.dtype)
    drawn = {name: 0.2 * random.normal((everywhere,)) for name in biases}
    router = Router(weight[1:].clone(), top_k, **drawn, **routing or {})  # type: ignore[arg-type]
    if shared_width:
        parts, gate = rows_of_a_column(options.get("activation", "silu")), weight[:1].clone() if gated else None
        options["shared"] = _shared_expert(random, hidden, shared_width, shared_form or form, parts, gate)
    norming = Norm(0.2 * random.normal((hidden,), x.dtype), offset=1.0, residual=random.normal(x.shape, x.dtype))
    choices = Guarded((tokens, top_k), torch.int32, device), Guarded((tokens, top_k), torch.float32, device)
    residual_out = Guarded(x.shape, x.dtype, device)
    return BlockCase(
        x, router, routed.w13, routed.w2, norming if norm else None, routed.output, *choices, residual_out, options
    )


def samples(sizes: Sizes) -> Samples:
    hidden, width = align(sizes.k // 4, 32), align(sizes.n // 4, 32)
    whole: dict[str, Any] = {"shared_width": width, "gated": True, "norm": True, "biases": ("choice_bias",)}
    whole["routing"] = {"scoring": "sigmoid", "scale": 2.5}
    return {
        f"expert block, {rows} rows": partial(expert_block, rows, 5, 2, hidden, width, **whole)
        for rows in (sizes.few_rows, sizes.many_rows)
    }
