"""Moves a transformers model that was loaded from a quantised checkpoint onto `linear` and `moe`."""

import importlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.encoding import FP8
from ..core.support import is_supported
from ..ops.linear.calls import linear
from ..ops.moe.calls import moe
from ..weights.formats import FORMATS, format_of_tensors
from . import compressed_tensors

__all__ = ["Takeover", "take_over"]

_GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swigluoai_uninterleave": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


@dataclass(frozen=True)
class Takeover:
    """What `take_over` did, by the names of `model.named_modules()`. Printing it gives a summary."""

    taken: tuple[str, ...]
    left: dict[str, str]  # the reason for each linear or expert layer that stays with transformers

    def __str__(self) -> str:
        first_with = {reason: name for name, reason in reversed(self.left.items())}
        lines = [f"sm12x_gemm runs {len(self.taken)} of {len(self.taken) + len(self.left)} linear and expert layers."]
        for reason, count in Counter(self.left.values()).items():
            others = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"Left to transformers: {first_with[reason] or 'model'}{others} ({reason}).")
        return "\n".join(lines)


def _run_linear(layer: Any, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.weight_scale_inv, layer.bias)


def _run_linear_by_row(layer: Any, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.weight_scale.T, layer.bias)


def _run_grouped_linear(layer: Any, x: Tensor) -> Tensor:
    groups = layer.n_groups
    biases = [None] * groups if layer.bias is None else layer.bias.chunk(groups)
    parts = zip(x.unbind(-2), layer.weight.chunk(groups), layer.weight_scale_inv.chunk(groups), biases, strict=True)
    return torch.stack([linear(*part) for part in parts], dim=-2)


def _has_gate(layer: Any) -> bool:
    return hasattr(layer, "gate_up_proj")


def _run_experts(
    layer: Any, activation: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if _has_gate(layer) else "up_proj"
    w13, w2 = ((getattr(layer, name), getattr(layer, f"{name}_scale_inv")) for name in (first, "down_proj"))
    if layer.block_size is None and layer.down_proj.dtype == FP8:
        w13 = (w13[0], w13[1].reshape(len(w13[0]), -1))  # one scale for the gate rows and one for the up rows
    ids, weights = top_k_index.contiguous(), top_k_weights.contiguous()
    return moe(
        hidden_states,
        w13,
        w2,
        ids,
        weights,
        activation=activation,
        swiglu_limit=layer.limit if _has_gate(layer) else None,
    )


def _check_device(weight: Tensor) -> None:
    if not (answer := is_supported(weight.device)):
        raise ValueError(answer.reason)


def _check_weight(layer: Any, weight: Tensor, parts: int = 1) -> None:
    """The calls tell a block from the shape of the scales, which another block may happen to share."""
    if weight.element_size() > 1:
        raise ValueError("it is not quantised")
    _check_device(weight)
    if weight.dtype != FP8 or layer.block_size is None:
        return
    rows, depth = layer.block_size
    if (rows, depth) not in (blocks := FORMATS["fp8"].blocks):
        known = ", ".join(f"{each[0]} x {each[1]}" for each in blocks)
        raise ValueError(f"its blocks are {rows} x {depth}, but must be one of {known}")
    if parts > 1 and (each_part := weight.shape[-2] // parts) % rows:
        raise ValueError(f"it stacks matrices of {each_part} rows, which must be a multiple of the block's {rows}")


def _activation_of(layer: Any) -> str:
    """Told by its values, since each release of transformers adds forms of the gate, and attributes that pick them."""
    sizes = torch.tensor([0.3, 1.0, 2.5, 6.0, 40.0, 1000.0], dtype=torch.float64)
    both = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
    gate, up = both.chunk(2, dim=1)
    if not _has_gate(layer):
        if torch.allclose(layer.act_fn(both), both.relu().square()):
            return "relu2"
        raise ValueError("it has no gate, and its activation is not squared ReLU")
    if layer.limit is not None:
        gate, up = gate.clamp(max=layer.limit), up.clamp(-layer.limit, layer.limit)
    for name, function in _GATES.items():
        if torch.allclose(layer._apply_gate(both), function(gate, up), rtol=1e-6, atol=1e-6):
            return name
    raise ValueError("its gate is not SiLU, GELU or MiniMax-M3's, with or without a limit before it")


def _forward_for_compressed(layer: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
    if type(layer).__name__ == "CompressedTensorsFP8Linear":
        forward, values = partial(_run_linear_by_row, layer), layer.weight
    else:
        layout = compressed_tensors.layout_of(layer)
        forward, values = partial(compressed_tensors.run, layer, layout), getattr(layer, layout.values)
    _check_device(values)
    forward(values.new_empty((0, layer.in_features), dtype=dtype))
    return forward


def _forward_for(layer: Any, fp8: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Raises TypeError or ValueError with the reason if there is none. Calls with no tokens only check."""
    is_compressed = type(layer) is torch.nn.Linear and compressed_tensors.is_compressed(layer)
    if is_compressed or type(layer).__name__ == "CompressedTensorsFP8Linear":
        return _forward_for_compressed(layer, dtype)
    if type(layer) is fp8.FP8Linear:
        _check_weight(layer, layer.weight)
        forward = partial(_run_linear, layer)
        forward(layer.weight.new_empty((0, format_of_tensors(layer.weight, None).size(layer.weight)[1]), dtype=dtype))
    elif type(layer) is fp8.FP8GroupedLinear:
        _check_weight(layer, layer.weight, layer.n_groups)
        if layer.block_size is None:
            raise ValueError("its groups share one scale, but must have scales in blocks")
        forward = partial(_run_grouped_linear, layer)
        forward(
            layer.weight.new_empty(
                (0, layer.n_groups, format_of_tensors(layer.weight, None).size(layer.weight)[1]), dtype=dtype
            )
        )
    elif type(layer) is fp8.FP8Experts:
        if layer.has_bias or getattr(layer, "has_post_expert_norm", False):
            raise ValueError("its experts must have no bias or norm of their own")
        _check_weight(layer, layer.gate_up_proj if _has_gate(layer) else layer.up_proj, parts=1 + _has_gate(layer))
        forward, empty = partial(_run_experts, layer, _activation_of(layer)), layer.down_proj.new_empty
        forward(empty((0, layer.hidden_dim), dtype=dtype), empty((0, 1), dtype=torch.int64), empty((0, 1), dtype=dtype))
    elif isinstance(layer, fp8.FP8Linear | fp8.FP8Experts):
        raise TypeError(f"it is a {type(layer).__name__}, whose forward is not known")
    else:
        raise TypeError("it is not quantised, or transformers has dequantised it")
    return forward


def _forward_attribute(layer: Any) -> str:
    """The attribute that holds the layer's own forward. accelerate's hooks, which move tensors, call _old_forward."""
    name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
    current = getattr(layer, name)
    ours = _run_linear, _run_linear_by_row, _run_grouped_linear, _run_experts, compressed_tensors.run
    function = getattr(current, "__func__", None)
    if compressed_tensors.is_compressed(layer):  # its wrapper only rounds the tokens as the checkpoint declares
        function = getattr(function, "__wrapped__", function)
    if getattr(current, "func", None) not in ours and function is not type(layer).forward:
        raise ValueError("its forward has been replaced, as tensor and expert parallelism do")
    return name


def take_over(model: torch.nn.Module) -> Takeover:
    """Runs the quantised linear layers and experts of a loaded transformers model on this library's kernels, in place.

    No weight is copied or changed, so `state_dict` and `save_pretrained` give what they gave. The quantised weights and
    their scales stop requiring grad. Kernels are built at each layer's first call. A second call changes nothing.

    Args:
        model: A model from `from_pretrained` with the quantisation method "fp8" or "compressed-tensors", in bfloat16
            or float16, on its GPUs. Of the first kind a submodule will do, to take only the layers in it. The second
            kind must not have been called yet.

    Returns:
        The names of the layers that were taken, and a reason for each linear or expert layer that was left as it is.

    Raises:
        TypeError: `model` is no torch.nn.Module.
        ValueError: Its dtype is another, or none of its layers can be taken. The message has the reasons.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"take_over: model is a {type(model).__name__}, but must be a torch.nn.Module.")
    dtype = getattr(model, "dtype", torch.bfloat16)
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"take_over: model.dtype is {dtype}, but must be torch.bfloat16 or torch.float16.")

    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    taken, left, is_whole = [], {}, hasattr(model, compressed_tensors.HOOK)
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear) and not hasattr(layer, "_apply_gate"):
            continue
        try:
            attribute = _forward_attribute(layer)
            is_ours = isinstance(getattr(layer, attribute), partial)
            if compressed_tensors.is_compressed(layer) and not (is_whole or is_ours):
                raise ValueError("the whole model's first call would dequantise it, so pass that model")
            forward = _forward_for(layer, fp8, dtype)
        except (TypeError, ValueError) as reason:
            left[name] = str(reason).rstrip(".")
            continue
        setattr(layer, attribute, forward)
        # transformers marks them as trainable, and `linear` would then refuse the gradient of its input too.
        for key, parameter in layer.named_parameters():
            parameter.requires_grad_(key == "bias" and parameter.requires_grad)
        taken.append(name)

    result = Takeover(tuple(taken), left)
    if not taken:
        raise ValueError(f"take_over: model has no quantised layer that the kernels can run.\n{result}")
    if is_whole:
        compressed_tensors.keep_compressed(model, [model.get_submodule(name) for name in taken])
    return result
