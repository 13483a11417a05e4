"""The table of vLLM's methods for experts, with the layout that each one holds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...base.formats import ScaleFormat
from ...weights import layouts
from ...weights.layouts import Layout
from ...weights.schemes import SCHEMES, Scheme
from .. import adapters
from ..experts import why_other_block
from ..seams import Options, Seam
from . import quantisation
from .model import LAYERS

METHODS = f"{LAYERS}.quantization"
COMPRESSED = f"{METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
GPT_OSS = Seam(f"{METHODS}.mxfp4:GptOssMxfp4MoEMethod")
UNQUANTISED = Seam(f"{LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod")
COMPRESSED_FP8 = Seam(f"{COMPRESSED}_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod")
COMPRESSED_INTEGERS = Seam(f"{COMPRESSED}_wna16:CompressedTensorsWNA16MoEMethod")

GPTQ_OPTIONS = Options(
    Seam(f"{METHODS}.auto_gptq:AutoGPTQConfig"),
    "weight_bits group_size desc_act is_sym lm_head_quantized dynamic full_config modules_in_block_to_quantize",
)
AWQ_OPTIONS = Options(
    Seam(f"{METHODS}.auto_awq:AutoAWQConfig"),
    "weight_bits group_size zero_point lm_head_quantized modules_to_not_convert full_config",
)
WNA16_OPTIONS = Options(
    Seam(f"{METHODS}.moe_wna16:MoeWNA16Config"),
    "linear_quant_method weight_bits group_size has_zp lm_head_quantized modules_to_not_convert full_config",
)


@dataclass(frozen=True)
class Adapter(adapters.Adapter):
    """A row for one of vLLM's methods for experts.

    Args:
        options: Those of the method's `quant_config`.
        scheme: For a method that pads its weights or quantises them as it loads, whose parameters do not yet tell what
            `moe` will get.
        in_checkpoint: Given the method, the checkpoint's layout, if its loader converts that.
    """

    options: Options | None = None
    scheme: Scheme | None = None
    in_checkpoint: Callable[[Any], Layout] | None = None


def _always(method: Any) -> bool:
    return True


def _never(method: Any) -> bool:
    return False


def _unless_16_bits(method: Any) -> bool:
    return not method.use_a16


def _only(layout: Layout) -> Callable[[Any, Any], Layout]:
    return lambda method, layer: layout


def _unquantised(method: Any, layer: Any) -> Layout:
    return layouts.FP16 if layer.params_dtype == torch.float16 else layouts.BF16


def _fp8(method: Any, layer: Any) -> Layout | str:
    return (why_other_block(method.scale_block_size) or layouts.FP8_BLOCKS) if method.block_quant else layouts.FP8


def _compressed_fp8(method: Any, layer: Any) -> Layout | str:
    return (method.block_quant and why_other_block(method.weight_block_size)) or layouts.FP8


def _nvfp4(method: Any, layer: Any) -> Layout | str:
    is_compressed = method.quant_config.weight_scale_encoding or method.csf_scales
    return "the scales are compressed" if is_compressed else layouts.NVFP4


def _compressed_integers(method: Any, layer: Any) -> Layout | str:
    if method.num_bits not in (4, 8):
        return f"the weights have {method.num_bits} bits"
    if method.weight_quant.actorder == "group":
        return "the groups are not in the order of the inputs"
    return layouts.packed_integers(method.num_bits, not method.symmetric)


def _gptq(method: Any, layer: Any) -> Layout | str:
    config = method.quant_config
    if config.desc_act or not config.is_sym:
        return "GPTQ weights are taken only if symmetric and in the order of the inputs"
    return layouts.gptq(config.quant_type.size_bits)


def _awq(method: Any, layer: Any) -> Layout:
    return layouts.AWQ if method.quant_config.zero_point else replace(layouts.AWQ, zeros=None)


def _wna16_checkpoint(method: Any) -> Layout:
    config = method.quant_config
    layout = layouts.gptq(config.weight_bits) if config.linear_quant_method == "gptq" else layouts.AWQ
    return replace(layout, zeros="qzeros" if config.has_zp else None)


def _wna16(method: Any, layer: Any) -> Layout:
    """vLLM chooses this method for GPTQ and AWQ experts whose sizes Marlin refuses. Its loader reorders them."""
    return replace(_wna16_checkpoint(method), order="rows")


def _mxfp4(target: str, layout: Layout) -> Adapter:
    return Adapter(
        Seam(target), _only(layout), lambda method: method.activation_key is not None, scheme=SCHEMES["mxfp4"]
    )


def _online(target: str, layout: Layout, scheme: Scheme) -> Adapter:
    return Adapter(Seam(f"{METHODS}.online.{target}"), _only(layout), _always, scheme=scheme)


ADAPTERS = (
    Adapter(UNQUANTISED, _unquantised, _never),
    Adapter(Seam(f"{METHODS}.fp8:Fp8MoEMethod"), _fp8, _always, quantisation.FP8_OPTIONS),
    _mxfp4(f"{METHODS}.mxfp4:Mxfp4MoEMethod", layouts.MXFP4),
    _mxfp4(GPT_OSS.target, layouts.MXFP4),
    # ModelOpt. Its mixed precision gives each layer one of these methods, or the one for FP8 above.
    Adapter(Seam(f"{METHODS}.modelopt:ModelOptNvFp4FusedMoE"), _nvfp4, _unless_16_bits, quantisation.NVFP4_OPTIONS),
    Adapter(Seam(f"{METHODS}.modelopt:ModelOptFp8MoEMethod"), _only(layouts.FP8), _always),
    Adapter(Seam(f"{METHODS}.modelopt:ModelOptMxFp8FusedMoE"), _only(layouts.MXFP8), _always),
    Adapter(
        Seam(f"{METHODS}.modelopt:ModelOptInt8PbWoMoEMethod"),
        _only(replace(layouts.packed_integers(8, False), values="weight")),
        _never,
    ),
    # compressed-tensors.
    Adapter(COMPRESSED_FP8, _compressed_fp8, _always),
    Adapter(COMPRESSED_INTEGERS, _compressed_integers, _never),
    Adapter(
        Seam(f"{COMPRESSED}_w4a4_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod"),
        _only(layouts.PACKED_NVFP4),
        _unless_16_bits,
    ),
    Adapter(Seam(f"{COMPRESSED}_w8a8_mxfp8:CompressedTensorsW8A8Mxfp8MoEMethod"), _only(layouts.MXFP8), _always),
    _mxfp4(f"{METHODS}.mxfp4:PackedMxfp4MoEMethod", layouts.PACKED_MXFP4),
    _mxfp4(f"{COMPRESSED}_w4a8_mxfp4:CompressedTensorsW4A8Mxfp4MoEMethod", layouts.PACKED_MXFP4),
    _mxfp4(f"{COMPRESSED}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod", layouts.PACKED_MXFP4),
    # GPTQ, AWQ and AutoRound.
    Adapter(Seam(f"{METHODS}.auto_gptq:AutoGPTQMoEMethod"), _gptq, _never, GPTQ_OPTIONS),
    Adapter(Seam(f"{METHODS}.auto_awq:AutoAWQMoEMethod"), _awq, _never, AWQ_OPTIONS),
    Adapter(Seam(f"{METHODS}.moe_wna16:MoeWNA16Method"), _wna16, _never, WNA16_OPTIONS, None, _wna16_checkpoint),
    _mxfp4(f"{METHODS}.inc.schemes.inc_mxfp4_moe:INCMxfp4MoEMethod", layouts.PACKED_MXFP4),
    Adapter(Seam(f"{METHODS}.inc.schemes.inc_mxfp8_moe:INCMxfp8MoEMethod"), _only(layouts.MXFP8), _always),
    # What vLLM quantises as it loads.
    _online("fp8:Fp8PerTensorOnlineMoEMethod", layouts.FP8, SCHEMES["fp8-tensor"]),
    _online("fp8:Fp8PtpcOnlineMoEMethod", layouts.FP8, SCHEMES["fp8-rows"]),
    _online("fp8:Fp8PerBlockOnlineMoEMethod", layouts.FP8_BLOCKS, SCHEMES["fp8"]),
    _online("mxfp8:Mxfp8OnlineMoEMethod", layouts.MXFP8, Scheme("e4m3", ScaleFormat("e8m0", 1, 32))),
    Adapter(
        Seam(f"{METHODS}.online.mxfp4:Mxfp4OnlineMoEMethod"),
        _only(layouts.MXFP4),
        lambda method: method.activation_quant_key is not None,
        scheme=SCHEMES["mxfp4"],
    ),
    # DeepSeek V4.1 on Hopper.
    _mxfp4("vllm.models.deepseek_v41.nvidia.quantization:MarlinMxfp4MoEMethod", layouts.MXFP4),
)
