"""What the expert and linear parts both ask of vLLM's quantisation: its options, and the format of a layer's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ...weights.crossing import quantize_input_for
from ..parts import first
from ..seams import ChangedSeamError, Options, Seam
from .model import LAYERS, Model, variable

FP8_OPTIONS = Options(
    Seam(f"{LAYERS}.quantization.fp8:Fp8Config"),
    "is_checkpoint_fp8_serialized activation_scheme ignored_layers weight_block_size store_dtype scale_fmt",
)
NVFP4_OPTIONS = Options(
    Seam(f"{LAYERS}.quantization.modelopt:ModelOptNvFp4Config"),
    "quant_method is_checkpoint_nvfp4_serialized kv_cache_quant_algo exclude_modules group_size quantization_args "
    "weight_scale_encoding",
)
GPTQ_OPTIONS = Options(
    Seam(f"{LAYERS}.quantization.auto_gptq:AutoGPTQConfig"),
    "weight_bits group_size desc_act is_sym lm_head_quantized dynamic full_config modules_in_block_to_quantize",
)
AWQ_OPTIONS = Options(
    Seam(f"{LAYERS}.quantization.auto_awq:AutoAWQConfig"),
    "weight_bits group_size zero_point lm_head_quantized modules_to_not_convert full_config",
)


def require_known_tensors(layer: Any, known: Iterable[str], starting: tuple[str, ...] = ("",)) -> None:
    """A parameter that a later vLLM adds to a layer would be loaded, and then play no part in our result."""
    own = {name for name, _ in layer.named_parameters(recurse=False) if name.startswith(starting)}
    if unknown := own - set(known):
        method = type(layer.quant_method)
        raise ChangedSeamError(f"{method.__module__}.{method.__name__} has an unknown tensor: {min(unknown)}")


@dataclass(frozen=True, slots=True)
class Tokens:
    """How a layer's tokens are to be held."""

    why_not_ours: str | None  # if the user insists on a format that this library would not run exactly
    quantize_input: Any


def _users_spec(model: Model, call: str, layer: Any, prefix: str) -> Any:
    """What --quantization-config says of this layer, or None."""
    arguments = model.model_config.quantization_config
    if getattr(arguments, "targets", None) is None:
        return getattr(arguments, call, None)
    # Beside a checkpoint's own quantisation, that of the flag is a member.
    online = model.config.quant_config.online_quantization_config or model.config.quant_config
    target = online._resolve_targets_quant_method_metadata(prefix, type(layer))
    return target and target[3]


def tokens_of(
    model: Model, call: Literal["linear", "moe"], layer: Any, prefix: str, form: str, declares: bool
) -> Tokens:
    """`declares` tells whether the checkpoint declares quantised tokens for this layer, whose weights are in `form`.

    Few tokens stay in 16 bits here whatever a checkpoint declares, so a request for any quantised format is not met.
    """
    if form == "bf16":
        return Tokens(None, False)
    spec = _users_spec(model, call, layer, prefix)
    if is_overridden := spec is not None and "activation" in spec.fields_set:
        declares = spec.activation is not None
    reason = first(
        {
            "--quantization-config asks for an activation format": is_overridden and declares,
            "VLLM_HUMMING_INPUT_QUANT_CONFIG is set": variable("VLLM_HUMMING_INPUT_QUANT_CONFIG"),
            "VLLM_STRICT_QUANT_SCHEME is 1, and few tokens would not be quantised": declares
            and variable("VLLM_STRICT_QUANT_SCHEME"),
        }
    )
    return Tokens(reason, quantize_input_for(declares))
