"""Cases of the hyper-connection layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.integers import align
from ..core.plan import Plan
from ..ops.mhc.problem import HIDDEN_STEP, OUTPUTS, STREAMS, Step
from ..reference import mhc as maths
from .cases import Case, Device, Samples, Sizes, covering
from .checker import CORE_ERROR, Core, Mismatch, check
from .inputs import Random

CALLS: dict[Step, str] = {"pre": "mhc_pre", "post": "mhc_post", "post_pre": "mhc_fused_post_pre", "head": "mhc_head"}
# TF32 rounds each weight by up to 2^-11. The errors have random signs, so this many times their root sum of squares
# bounds a logit's, far more tightly than their plain sum.
DEVIATIONS = 4


def _check_within(actual: Tensor, exact: Tensor, allowed: Tensor) -> float:
    return check(actual, exact, allowed / CORE_ERROR["mma"], "mma")


@dataclass
class MhcCase(Case):
    step: Step
    call: str
    x: Tensor
    residual: Tensor
    post: Tensor
    comb: Tensor
    fn: Tensor
    hc_scale: Tensor
    hc_base: Tensor
    norm_weight: Tensor | None
    # No two are equal, and all are large enough for a mix-up to show.
    rms_eps: float = 0.03
    pre_eps: float = 0.02
    sinkhorn_eps: float = 0.01
    post_multiplier: float = 2.0
    sinkhorn_repeat: int = 20
    norm_eps: float = 0.05

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        streams = (self.x, self.residual, self.post, self.comb) if "post" in self.step else (self.residual,)
        if self.step == "post":
            return streams, {}
        gates = (*streams, self.fn, self.hc_scale, self.hc_base, self.rms_eps, self.pre_eps)
        if self.step == "head":
            return gates, {}
        norm = {"norm_weight": self.norm_weight, "norm_eps": self.norm_eps}
        return (*gates, self.sinkhorn_eps, self.post_multiplier, self.sinkhorn_repeat), norm

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        if any(output.isnan().any() for output in self.outputs()):
            raise Mismatch("a result holds NaN")
        tokens = covering(len(self.residual), self.residual.device)
        outputs, residual, worst = [output[tokens] for output in self.outputs()], self.residual[tokens], 0.0
        if "post" in self.step:
            operands = self.x[tokens], residual, self.post[tokens], self.comb[tokens]
            exact, magnitude = (residual.new_empty(residual.shape, dtype=torch.float64) for _ in range(2))
            maths.mhc_post(*operands, out=exact)
            maths.mhc_post(*(operand.abs() for operand in operands), out=magnitude)
            residual = outputs.pop(0)
            worst = check(residual, exact, magnitude, "mma")
        return max(worst, self._check_pre(residual, *outputs)) if outputs else worst

    def _check_pre(self, residual: Tensor, *outputs: Tensor) -> float:
        logits = maths.gate_logits(residual, self.fn, self.hc_scale, self.hc_base, self.rms_eps)
        squares = residual.double().flatten(1).square()
        norms = (squares @ self.fn.double().square().T / (squares.mean(-1, keepdim=True) + self.rms_eps)).sqrt()
        # No gate changes faster than its logit, as a share of itself.
        error = DEVIATIONS * 2**-11 * norms.amax(-1, keepdim=True) * self.hc_scale.abs().max() + 2**-17

        gates = logits[:, :STREAMS].sigmoid() + self.pre_eps
        exact, allowed = maths.joined(residual, gates), error * maths.joined(residual.abs(), gates)
        if self.norm_weight is not None and self.step != "head":
            factor = (exact.square().mean(-1, keepdim=True) + self.norm_eps).rsqrt() * self.norm_weight
            exact, allowed = exact * factor, 2 * allowed * factor.abs()
        worst = _check_within(outputs[-1], exact, allowed + 2**-126)
        if self.step == "head":
            return worst
        post = logits[:, STREAMS : 2 * STREAMS, None].sigmoid() * self.post_multiplier
        comb = maths.sinkhorn(logits[:, 2 * STREAMS :], self.sinkhorn_eps, self.sinkhorn_repeat)
        return max(
            worst,
            _check_within(outputs[0], post, error[..., None] * post.abs() + 2**-126),
            _check_within(outputs[1], comb, 2 * error[..., None] * comb + 2**-126),
        )


def mhc(step: Step, tokens: int, hidden: int, device: Device, *, norm: bool = True, seed: int = 0) -> MhcCase:
    """Tokens differ in size, and the logits are near 1, where the gates are steepest."""
    random, outputs = Random(device, seed), OUTPUTS[step]
    sizes = random.normal((tokens, STREAMS, 1)).exp2().bfloat16()
    return MhcCase(
        step,
        CALLS[step],
        x=random.values((tokens, hidden), "bf16"),
        residual=random.values((tokens, STREAMS, hidden), "bf16").mul_(sizes),
        post=random.normal((tokens, STREAMS, 1)).sigmoid() * 2,
        comb=random.normal((tokens, STREAMS, STREAMS)).softmax(-1),
        fn=random.normal((outputs, STREAMS * hidden)) * (STREAMS * hidden) ** -0.5,
        hc_scale=torch.tensor([0.9, 0.6, 1.2][: 1 if step == "head" else 3], device=device),
        hc_base=random.normal((outputs,)),
        norm_weight=random.values((hidden,), "bf16") if norm else None,
    )


def samples(sizes: Sizes) -> Samples:
    hidden = align(sizes.n, 4 * HIDDEN_STEP)
    return {f"mHC {step}": partial(mhc, step, sizes.few_rows, hidden) for step in CALLS}
