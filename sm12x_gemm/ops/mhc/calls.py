"""The public calls of the hyper-connection layers."""

import torch
from torch import Tensor

from ...base.encoding import require
from ...base.scalars import at_most, finite, whole
from . import launch
from .problem import MAX_HIDDEN, MAX_SINKHORN_REPEAT, MAX_TOKENS, STREAMS


def _check_residual(call: str, residual: Tensor) -> None:
    require(call, "residual", residual, (torch.bfloat16,), (3,))
    if residual.shape[1] != STREAMS:
        raise ValueError(f"{call}: residual has shape {tuple(residual.shape)}, but must have {STREAMS} streams.")
    at_most(call, "the number of tokens in residual", residual.shape[0], MAX_TOKENS)
    at_most(call, "the hidden size (the last dimension of residual)", residual.shape[2], MAX_HIDDEN)


def _constants(
    call: str, rms_eps: float, pre_eps: float, sinkhorn_eps: float, multiplier: float, repeat: int, norm_eps: float
) -> tuple[float, ...]:
    return (
        finite(call, "rms_eps", rms_eps),
        finite(call, "hc_pre_eps", pre_eps),
        finite(call, "hc_sinkhorn_eps", sinkhorn_eps),
        finite(call, "hc_post_mult_value", multiplier),
        whole(call, "sinkhorn_repeat", repeat, 1, MAX_SINKHORN_REPEAT),
        finite(call, "norm_eps", norm_eps),
    )


def _pre_outputs(residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, _, hidden = residual.shape
    post_mix = residual.new_empty((tokens, STREAMS, 1), dtype=torch.float32)
    comb_mix = residual.new_empty((tokens, STREAMS, STREAMS), dtype=torch.float32)
    return post_mix, comb_mix, residual.new_empty((tokens, hidden))


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The step before a sublayer: its input, and the gates with which mhc_post will mix its output in.

    A token's four streams are normalised by their joint RMS and projected by `fn` in TF32. The 24 results, scaled and
    shifted, give 4 gates for the input, 4 for the output and a 4 x 4 mix of the streams.

    Args:
        residual: bfloat16 [T, 4, H], where H is a multiple of 64, up to 16384.
        fn: float32 [24, 4 H].
        hc_scale: float32 [3], for those three parts of the projection.
        hc_base: float32 [24], added after scaling.
        rms_eps: Added to the mean square before the projection.
        hc_pre_eps: Added to the sigmoid of each input gate.
        hc_sinkhorn_eps: Added to the softmax of the mix, and to each sum that normalises it.
        hc_post_mult_value: Multiplies the sigmoid of each output gate.
        sinkhorn_repeat: Rounds of normalising the mix's rows and columns, from 1 to 1000.
        norm_weight: bfloat16 [H]. If given, the sublayer's input also passes through RMSNorm with this weight.
        norm_eps: Added to that norm's mean square.

    Returns:
        post_mix, float32 [T, 4, 1]; comb_mix, float32 [T, 4, 4]; and layer_input, bfloat16 [T, H].

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device.
    """
    call = "mhc_pre"
    _check_residual(call, residual)
    constants = _constants(call, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps)
    post_mix, comb_mix, layer_input = _pre_outputs(residual)
    launch.pre(call, [residual, fn, hc_scale, hc_base, norm_weight], [layer_input, post_mix, comb_mix], constants)
    return post_mix, comb_mix, layer_input


def mhc_post(
    x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The step after a sublayer. Stream j becomes post[j] * x + the sum over i of comb[i, j] * residual[i].

    Args:
        x: The sublayer's output, bfloat16 [T, H], where H is a multiple of 64, up to 16384.
        residual: bfloat16 [T, 4, H].
        post_layer_mix: float32 [T, 4, 1] or [T, 4], from mhc_pre.
        comb_res_mix: float32 [T, 4, 4], from mhc_pre.
        out: bfloat16 [T, 4, H] to write into.

    Returns:
        The new residual, bfloat16 [T, 4, H].

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps one.
    """
    _check_residual("mhc_post", residual)
    if out is None:
        out = residual.new_empty(residual.shape)
    launch.post("mhc_post", [residual, x, post_layer_mix, comb_res_mix], [out])
    return out


def mhc_fused_post_pre(
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """mhc_post for one sublayer and then mhc_pre for the next, with the same bits, in two launches.

    Args:
        x, residual, post_layer_mix, comb_res_mix: As in mhc_post.
        fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_weight,
            norm_eps: As in mhc_pre.

    Returns:
        The new residual, bfloat16 [T, 4, H], and then what mhc_pre returns for it: post_mix, comb_mix and layer_input.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device.
    """
    call = "mhc_fused_post_pre"
    _check_residual(call, residual)
    constants = _constants(call, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps)
    out, (post_mix, comb_mix, layer_input) = residual.new_empty(residual.shape), _pre_outputs(residual)
    inputs = [residual, x, post_layer_mix, comb_res_mix, fn, hc_scale, hc_base, norm_weight]
    launch.post_pre(call, inputs, [out, layer_input, post_mix, comb_mix], constants)
    return out, post_mix, comb_mix, layer_input


def mhc_head(residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor, rms_eps: float, hc_eps: float) -> Tensor:
    """The model's last step, which joins the streams: mhc_pre's input gates and their weighted sum, with no norm.

    Args:
        residual: bfloat16 [T, 4, H], where H is a multiple of 64, up to 16384.
        fn: float32 [4, 4 H].
        hc_scale: float32 [1].
        hc_base: float32 [4].
        rms_eps: Added to the mean square before the projection.
        hc_eps: Added to the sigmoid of each gate.

    Returns:
        The hidden states, bfloat16 [T, H].

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device.
    """
    call = "mhc_head"
    _check_residual(call, residual)
    constants = finite(call, "rms_eps", rms_eps), finite(call, "hc_eps", hc_eps)
    hidden = residual.new_empty((residual.shape[0], residual.shape[2]))
    launch.head(call, [residual, fn, hc_scale, hc_base], [hidden], constants)
    return hidden
