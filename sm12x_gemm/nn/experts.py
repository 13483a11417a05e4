"""The module of `moe`."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ..base.encoding import FLOATS, require
from ..ops.matmul.activation import ACTIVATIONS, rows_of_a_column
from ..ops.moe.calls import moe
from ..weights.conversion import quantised
from ..weights.schemes import TensorSpec, use_own_names
from ..weights.weight import Weight
from .formats import KeepsItsFormat, check_sizes, converted, scheme_named
from .stacked import unstack

# Each projection, and what Mixtral's and DeepSeek's own checkpoints call it.
PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Experts(KeepsItsFormat):
    """A layer's routed experts, stacked as `moe` takes them. They are all zeros until a checkpoint is loaded.

    Args:
        num_experts, hidden_size, intermediate_size: E, H and W. The last two are multiples of 32, of 16 in NVFP4, and
            of the group of an integer format.
        bias: Whether the projections have biases.
        format: As in `Linear`.
        activation, swiglu_limit, output_scale, quantize_input: As in `moe`.
        device: Where the tensors lie.
        dtype: That of the biases, and of the scales of a group of integers.

    The state dict has `N.gate_proj.`, `N.up_proj.` and `N.down_proj.` for each expert N, followed by the names that
    `Linear` has. Its tensors are views of the stacked buffers, such as `w13_weight` and `w2_weight_scale`.
    With "relu2" there is no `gate_proj`.

    Raises:
        ValueError: The format or the activation is unknown, or the sizes do not suit the format.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        format: str = "fp8",
        activation: str = "silu",
        swiglu_limit: float | None = None,
        output_scale: float = 1.0,
        quantize_input: bool | Literal["prefill"] = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        self._scheme = scheme = scheme_named("Experts", format).for_tokens(dtype)
        multiple = max(scheme.format.expert_multiple, scheme.k_multiple)
        sizes = {"hidden_size": (hidden_size, multiple), "intermediate_size": (intermediate_size, multiple)}
        check_sizes("Experts", {"num_experts": (num_experts, 1)} | sizes)
        # The gate's and the up rows' blocks cannot keep scales of their own where those rows alternate.
        accepted = [each for each in ACTIVATIONS if each != "swigluoai" or scheme.block_rows == 1]
        if activation not in accepted:
            raise ValueError(
                f"Experts: activation is {activation!r}, but with format {format!r} must be in {accepted}."
            )
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.format, self.activation = format, activation
        self.swiglu_limit, self.output_scale, self.quantize_input = swiglu_limit, output_scale, quantize_input
        self._names = tuple(scheme.tensors(0, 0))
        parts = rows_of_a_column(activation)
        self._projections = tuple(PROJECTIONS)[2 - parts :]
        for half, n, k in (("w13", parts * intermediate_size, hidden_size), ("w2", hidden_size, intermediate_size)):
            is_gated = half == "w13" and parts == 2
            self.register_buffer(f"{half}_bias", None, persistent=False)
            for name, part in (scheme.tensors(n, k) | ({"bias": TensorSpec((n,), dtype)} if bias else {})).items():
                shape = (num_experts, *(part.shape or (2,) * is_gated))
                if is_gated and name == "weight_scale_inv" and intermediate_size % scheme.block_rows:
                    # The up rows would start inside a block, so each projection keeps blocks of its own.
                    shape = (num_experts, 2, *scheme.tensors(intermediate_size, k)[name].shape)
                zeros = torch.zeros(shape, dtype=part.dtype, device=device)
                self.register_buffer(f"{half}_{name}", zeros, persistent=False)

    @classmethod
    def from_float(
        cls,
        w13: Tensor,
        w2: Tensor,
        format: str = "fp8",
        *,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        **options: Any,
    ) -> "Experts":
        """Quantises float weights [E, 2 W, H] and [E, H, W], laid out as for `moe`. `options` go to the constructor."""
        for name, weight in (("w13", w13), ("w2", w2)):
            require("Experts.from_float", name, weight, FLOATS, (3,))
        (experts, hidden, width), biases = w2.shape, {"w13_bias": w13_bias, "w2_bias": w2_bias}
        if w13.shape != (wanted := (experts, rows_of_a_column(options.get("activation", "silu")) * width, hidden)):
            raise ValueError(f"Experts.from_float: w13 has shape {tuple(w13.shape)}, but w2 needs it to be {wanted}.")
        has_bias = w13_bias is not None or w2_bias is not None
        options.setdefault("device", w13.device)
        made = cls(experts, hidden, width, has_bias, format=format, **options)
        for expert in range(experts):
            for projection, weight in zip(made._projections, (*made._halves(w13[expert]), w2[expert]), strict=True):
                for name, tensor in quantised(made._scheme, weight).items():
                    made._store(f"{expert}.{projection}.{name}", tensor, expert, projection, name)
        for name, bias in biases.items():
            if bias is not None:
                made.get_buffer(name).copy_(converted(name, bias, made.get_buffer(name)))
        return made

    def weight_of(self, half: str, expert: int | None = None) -> Weight:
        """The stack "w13" or "w2", or one expert's part of it."""
        stacks = [getattr(self, f"{half}_{name}") for name in self._names]
        return self._scheme.weight(stacks if expert is None else [stack[expert] for stack in stacks])

    def arguments(self) -> dict[str, Any]:
        """Those that `moe` and `expert_block` both take."""
        return {
            "w13": self.weight_of("w13"),
            "w2": self.weight_of("w2"),
            "w13_bias": self._buffers["w13_bias"],
            "w2_bias": self._buffers["w2_bias"],
            "activation": self.activation,
            "swiglu_limit": self.swiglu_limit,
            "quantize_input": self.quantize_input,
        }

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts. The arguments are as in `moe`."""
        arguments: dict[str, Any] = self.arguments() | {"expert_map": expert_map, "output_scale": self.output_scale}
        return moe(x, topk_ids=topk_ids, topk_weights=topk_weights, **arguments)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
        return f"{sizes}, format={self.format!r}, activation={self.activation!r}"

    def _halves(self, both: Tensor) -> tuple[Tensor, ...]:
        return (both[0::2], both[1::2]) if self.activation == "swigluoai" else both.chunk(len(self._projections) - 1)

    def _place(self, expert: int, projection: str, name: str) -> Tensor:
        """Where one of a checkpoint's tensors lies in the stacked buffers."""
        if projection == "down_proj":
            return self.get_buffer(f"w2_{name}")[expert]
        both = self.get_buffer(f"w13_{name}")[expert]
        if "gate_proj" not in self._projections:
            return both
        if both.dim() == 3 or both.shape == (2,):
            return both[int(projection == "up_proj")]
        return self._halves(both)[projection == "up_proj"]

    def _entries(self) -> Iterator[tuple[int, str, str]]:
        names = (*self._names, *["bias"] * (self._buffers["w2_bias"] is not None))
        return (
            (expert, each, name) for expert in range(self.num_experts) for each in self._projections for name in names
        )

    def _store(self, key: str, given: Any, expert: int, projection: str, name: str) -> None:
        place = self._place(expert, projection, name)
        place.copy_(converted(key, given, place, self._scheme.block_rows == 1))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for expert, projection, name in self._entries():
            destination[f"{prefix}{expert}.{projection}.{name}"] = self._place(expert, projection, name)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        own_keys = [key for key in state_dict if key.startswith(prefix)]
        if own_keys and local_metadata.get("assign_to_params_buffers"):
            # Separate tensors cannot become one without a copy, so `assign` only decides the device.
            device = max((state_dict[key] for key in own_keys), key=Tensor.numel).device
            if self.get_buffer("w2_weight").is_meta:
                self._apply(lambda tensor: torch.zeros_like(tensor, device=device))
            self.to(device)

        # Only gpt-oss has tensors of this name, and its gate and up rows alternate.
        if self.activation == "swigluoai" or f"{prefix}gate_up_proj_blocks" not in state_dict:
            sizes = self.num_experts, self.hidden_size, self.intermediate_size
            unstack(state_dict, prefix, self._scheme, sizes, self._halves, "gate_proj" in self._projections)
        for key in own_keys:
            for projection, other in PROJECTIONS.items():
                if f".{other}." in key[len(prefix) :]:
                    state_dict[prefix + key[len(prefix) :].replace(other, projection, 1)] = state_dict.pop(key)
        for expert, projection, name in self._entries():
            use_own_names(state_dict, start := f"{prefix}{expert}.{projection}.", (name,))
            if start + name in state_dict:
                self._store(start + name, state_dict.pop(start + name), expert, projection, name)
            else:
                missing_keys.append(start + name)
        # What is left is reported as unexpected.
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *rest)
