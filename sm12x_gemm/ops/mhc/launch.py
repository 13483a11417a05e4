"""The checks and launches of all four hyper-connection calls."""

from typing import Any

import torch

from ...base.environment import environment
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from .plan import PART_WIDTH, GatePlan, ProjectPlan
from .problem import OUTPUTS, STREAMS, MhcProblem, Step

_POST_INPUTS = ("x", "post_layer_mix", "comb_res_mix")
_PRE_INPUTS = ("fn", "hc_scale", "hc_base", "norm_weight")
_PRE_OUTPUTS = ("layer_input", "post_mix", "comb_mix")
# In the order of the operations' options.
_CONSTANTS = ("rms_eps", "pre_eps", "sinkhorn_eps", "post_multiplier", "sinkhorn_repeat", "norm_eps")


def _given(arguments: Arguments, name: str) -> str | None:
    return None if arguments.tensors.get(name) is None else name


def _rows(arguments: Arguments, name: str) -> dict[str, Any]:
    token, stream = byte_strides(arguments.tensors[name])[:2] if _given(arguments, name) else (0, 0)
    return {"data": _given(arguments, name), "token_stride": token, "stream_stride": stream}


def _check_post(arguments: Arguments, tokens: int, hidden: int) -> None:
    for name, shape in (("x", (tokens, hidden)), ("out", (tokens, STREAMS, hidden))):
        arguments.tensor(name, [torch.bfloat16])
        arguments.shape(name, shape, "to match residual")
        arguments.rows_aligned(name)
    arguments.writable("out")
    post = arguments.tensor("post_layer_mix", [torch.float32], 2, 3)
    arguments.shape("post_layer_mix", (tokens, STREAMS, 1)[: post.dim()], "to match residual")
    arguments.tensor("comb_res_mix", [torch.float32])
    arguments.shape("comb_res_mix", (tokens, STREAMS, STREAMS), "to match residual")
    for name in ("post_layer_mix", "comb_res_mix"):
        if tokens and not (mix := arguments.tensors[name])[0].is_contiguous():
            raise arguments.error(f"{name} has strides {mix.stride()}, but each token's part must be contiguous.")


def _check_pre(arguments: Arguments, hidden: int, outputs: int) -> None:
    shapes = {"fn": (outputs, STREAMS * hidden), "hc_scale": (1 if outputs == STREAMS else 3,), "hc_base": (outputs,)}
    for name, shape in shapes.items():
        arguments.tensor(name, [torch.float32])
        arguments.shape(name, shape, f"for {STREAMS} streams of {hidden}")
        arguments.rows_contiguous(name)
    arguments.rows_aligned("fn")
    if _given(arguments, "norm_weight"):
        arguments.tensor("norm_weight", [torch.bfloat16])
        arguments.shape("norm_weight", (hidden,), "to match residual")
        arguments.rows_aligned("norm_weight")


def _launches(arguments: Arguments, step: Step, constants: tuple[float, ...]) -> list[Launch]:
    tokens, _, hidden = (residual := arguments.tensors["residual"]).shape
    problem = MhcProblem(tokens, hidden, step, environment().batch_invariant)
    if need := problem.unmet_requirement():
        raise arguments.error(f"residual has shape {tuple(residual.shape)}, but {need}.")
    arguments.rows_aligned("residual")
    has_post, outputs = "post" in step, OUTPUTS[step]
    if has_post:
        _check_post(arguments, tokens, hidden)
    if outputs:
        _check_pre(arguments, hidden, outputs)
    arguments.check_device()
    if not tokens:
        return []

    plan: ProjectPlan = choose(problem, arguments)
    sms = arguments.sms
    is_capped = arguments.is_capped
    walkers = min(plan.walkers(tokens, sms), max(1, sms // plan.slices) if is_capped else tokens)
    fields = {
        "x": _rows(arguments, "x"),
        "residual": _rows(arguments, "residual"),
        "mixed": _rows(arguments, "out"),
        "post": _given(arguments, "post_layer_mix"),
        "comb": _given(arguments, "comb_res_mix"),
        "fn": _given(arguments, "fn"),
        "parts": "parts" if outputs else None,
        "post_stride": arguments.tensors["post_layer_mix"].stride(0) if has_post else 0,
        "comb_stride": arguments.tensors["comb_res_mix"].stride(0) if has_post else 0,
        "fn_stride": byte_strides(arguments.tensors["fn"])[0] if outputs else 0,
        "tokens": tokens,
    }
    project = Launch(plan, walkers * plan.slices, fields)
    if not outputs:
        return [project]

    arguments.scratch("parts", (tokens, plan.slices, PART_WIDTH), torch.float32)
    gate_fields = {
        "residual": _rows(arguments, "out" if has_post else "residual"),
        "layer_input": _rows(arguments, "layer_input"),
        "parts": "parts",
        "scale": "hc_scale",
        "base": "hc_base",
        "norm_weight": _given(arguments, "norm_weight"),
        "post": _given(arguments, "post_mix"),
        "comb": _given(arguments, "comb_mix"),
        **dict(zip(_CONSTANTS, constants, strict=True)),
        "tokens": tokens,
        "slices": plan.slices,
    }
    gate = GatePlan(hidden=hidden, outputs=outputs)
    return [project, Launch(gate, min(tokens, sms) if is_capped else tokens, gate_fields)]


@operation("mhc_pre", inputs=("residual", *_PRE_INPUTS), outputs=_PRE_OUTPUTS)
def pre(arguments: Arguments, *constants: float) -> list[Launch]:
    return _launches(arguments, "pre", constants)


@operation("mhc_post", inputs=("residual", *_POST_INPUTS), outputs=("out",))
def post(arguments: Arguments) -> list[Launch]:
    return _launches(arguments, "post", ())


@operation("mhc_post_pre", inputs=("residual", *_POST_INPUTS, *_PRE_INPUTS), outputs=("out", *_PRE_OUTPUTS))
def post_pre(arguments: Arguments, *constants: float) -> list[Launch]:
    return _launches(arguments, "post_pre", constants)


@operation("mhc_head", inputs=("residual", *_PRE_INPUTS[:3]), outputs=("layer_input",))
def head(arguments: Arguments, rms_eps: float, pre_eps: float) -> list[Launch]:
    return _launches(arguments, "head", (rms_eps, pre_eps, 0, 0, 0, 0))
