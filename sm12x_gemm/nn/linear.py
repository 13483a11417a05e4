"""The module of `linear`."""

from typing import Any

import torch
from torch import Tensor

from ..base.encoding import FLOATS, require
from ..base.formats import Quantising
from ..ops.linear.calls import linear
from ..weights.conversion import quantised
from ..weights.schemes import use_own_names
from .formats import KeepsItsFormat, check_sizes, converted, scheme_named


class Linear(KeepsItsFormat):
    """A linear layer whose weight stays as its checkpoint holds it. It is all zeros until one is loaded.

    Args:
        in_features, out_features, bias, device: As in torch.nn.Linear, but with no bias by default.
        format: "fp8" (128 x 128 blocks), "fp8-32" (32 x 32), "fp8-rows", "fp8-tensor", "mxfp4", "nvfp4", "bf16",
            "fp16", or "int4" or "int8" in groups of 128. Those two may go on with "-64", "-32" or "-rows" for other
            groups, and then with "-zeros" for zero points.
        quantize_input, out_dtype: As in `linear`.
        dtype: That of the bias, and of the scales of a group of integers.

    The state dict has `weight`; `weight_scale_inv` for FP8 blocks, or `weight_scale` for the other quantised formats;
    `weight_scale_2` for NVFP4; and any `weight_zero_point` and `bias`. The bias and a 16-bit weight are parameters, and
    the rest buffers.

    Raises:
        ValueError: The format is unknown, or does not suit the sizes.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        format: str = "fp8",
        quantize_input: Quantising = None,
        out_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        self._scheme = scheme_named("Linear", format).for_tokens(dtype)
        multiple = self._scheme.k_multiple
        check_sizes("Linear", {"in_features": (in_features, multiple), "out_features": (out_features, 1)})
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.quantize_input, self.out_dtype = quantize_input, out_dtype
        parts = self._scheme.tensors(out_features, in_features)
        self._names = tuple(parts)
        for name, part in parts.items():
            zeros = torch.zeros(part.shape, dtype=part.dtype, device=device)
            setattr(self, name, torch.nn.Parameter(zeros) if len(parts) == 1 else torch.nn.Buffer(zeros))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, format: str = "fp8", **options: Any) -> "Linear":
        """A quantised copy of `layer`, on its device. `options` go to the constructor."""
        require("Linear.from_float", "layer.weight", getattr(layer, "weight", None), FLOATS, (2,))
        (n, k), bias = layer.weight.shape, {} if layer.bias is None else {"bias": layer.bias}
        options = {"device": layer.weight.device, "dtype": layer.weight.dtype, **options}
        made = cls(k, n, bool(bias), format=format, **options)
        made.load_state_dict(quantised(made._scheme, layer.weight) | bias)
        return made

    def forward(self, x: Tensor) -> Tensor:
        """x @ weight.T + bias, for bfloat16 or float16 [..., in_features]."""
        weight = self._scheme.weight([getattr(self, name) for name in self._names])
        return linear(x, weight, bias=self.bias, quantize_input=self.quantize_input, out_dtype=self.out_dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, format={self.format!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        use_own_names(state_dict, prefix, self._names)
        for name in self._names:
            if (key := prefix + name) in state_dict:
                state_dict[key] = converted(key, state_dict[key], getattr(self, name), self._scheme.block_rows == 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)
