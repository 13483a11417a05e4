"""Weights for `--load-format dummy` that spread tokens over the experts, as a trained model's do.

vLLM's own are so small, or in quantised layers so large, that all tokens soon look alike and choose the same experts.
Here each token keeps its embedding, of size 1, and every layer adds less than that. A tensor's values depend only on
its name and shape, so two engines and all their ranks draw the same.
"""

import json
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...seams import Seam

GAIN = 0.5  # of each matrix
FP8_SIZE = 64.0  # of FP8 weights, and of NVFP4's FP8 scales
FP4_SIZE = 2.93  # the root mean square of the sixteen values
MOST_DRAWN = 1 << 24  # elements at a time, as FP8 values are drawn in float32

_QUANTISED = re.compile(r"(w13_|w2_|)(qweight|weight_packed|weight|scales|qzeros|weight_\w*(?:scale|zero_point)\w*)")
_FINAL_NORM = re.compile(r"(?!.*layers\.).*\bnorm(_f)?\.weight")

filled: list[tuple[str, tuple[int, ...], str]] = []


def _integer_bits(quantisation: object) -> int:
    """Packed words do not tell. Where a model mixes widths the widest counts, which makes the others smaller."""
    return 8 if re.search(r'"(num_)?bits": 8', json.dumps(quantisation, default=str)) else 4


def _code_size(values: Tensor, bits: int) -> float:
    if values.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        return FP4_SIZE
    if values.is_floating_point():
        return FP8_SIZE
    return float(2 ** (8 if values.dtype == torch.int8 else bits)) / math.sqrt(12)


def _fill_codes(values: Tensor, generator: torch.Generator) -> None:
    if values.is_floating_point() and values.dtype != torch.float4_e2m1fn_x2:
        for part in values.split(max(1, MOST_DRAWN // max(1, values[0].numel()))):
            drawn = torch.randn(part.shape, generator=generator, dtype=torch.float32, device=part.device)
            part.copy_(drawn.clamp_(-6, 6).mul_(FP8_SIZE))
    elif values.dtype == torch.int32:
        values.random_(-(1 << 31), 1 << 31, generator=generator)
    else:
        values.view(torch.uint8).random_(0, 256, generator=generator)


def _fill_scales(scales: Tensor, name: str, exponent: int) -> None:
    """A weight's scales multiply to a power of two, which every format can hold."""
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales.view(torch.uint8).fill_(127 + exponent)
    elif scales.element_size() == 1:
        scales.fill_(FP8_SIZE)
    elif name.endswith("global_scale"):
        scales.fill_(FP8_SIZE / 2.0**exponent)
    else:
        scales.fill_(2.0**exponent / (FP8_SIZE if name.endswith("_2") else 1))


def _quantised_values(owner: torch.nn.Module, prefix: str) -> Tensor | None:
    found = (getattr(owner, prefix + name, None) for name in ("weight_packed", "qweight", "weight"))
    values = next((each for each in found if isinstance(each, Tensor)), None)
    return None if values is None or (values.is_floating_point() and values.element_size() > 1) else values


def _fill(path: str, tensor: Tensor, owner: torch.nn.Module, hidden: int, bits: int) -> None:
    """Biases, tables of integers and whatever is not known keep the values that vLLM gave them."""
    name, generator = path.rpartition(".")[2], torch.Generator(tensor.device).manual_seed(zlib.crc32(path.encode()))
    if (match := _QUANTISED.fullmatch(name)) and (values := _quantised_values(owner, match[1])) is not None:
        if "scale" in name:
            _fill_scales(tensor, name, round(math.log2(GAIN / math.sqrt(hidden) / _code_size(values, bits))))
        elif "zero" in name:
            tensor.fill_((0x88888888 if bits == 4 else 0x80808080) - (1 << 32))
        else:
            _fill_codes(tensor, generator)
    elif not tensor.is_floating_point() or "bias" in name or hasattr(tensor, "dummy_weight_value"):
        return
    elif "input_" in name and "scale" in name:
        tensor.fill_(32 if "global" in name else 1 / 32)
    elif re.search("scale|scalar", name) or (tensor.dim() == 1 and re.search(r"norm\w*\.weight$", path)):
        tensor.fill_(1)
    elif tensor.dim() > 1 and tensor.element_size() > 1:
        is_embedding = type(owner).__name__.endswith("Embedding")
        tensor.normal_(0, 1 if is_embedding else GAIN / math.sqrt(tensor.shape[-1]), generator=generator)


def _load_weights(load: Callable[..., None], loader: object, model: torch.nn.Module, model_config: Any) -> None:
    # A layer that vLLM quantises as it loads has no memory yet. It gets its values from `_draw`.
    online = {module for module in model.modules() if any(each.is_meta for each in module.parameters(False))}
    load(loader, model, model_config)
    fields = model_config.hf_text_config
    bits = _integer_bits([getattr(each, "quantization_config", None) for each in (model_config.hf_config, fields)])
    stored = model.state_dict(keep_vars=True)
    with torch.no_grad():
        for path, tensor in (*model.named_parameters(), *model.named_buffers()):
            if path in stored and (owner := model.get_submodule(path.rpartition(".")[0])) not in online:
                _fill(path, tensor, owner, fields.hidden_size, bits)
                filled.append((path, tuple(tensor.shape), str(tensor.dtype)))
                if getattr(fields, "tie_word_embeddings", False) and _FINAL_NORM.fullmatch(path):
                    # Otherwise a tied head finds the token that came in far likelier than any other.
                    tensor.copy_(tensor.float() - 1 + 2 / fields.hidden_size)


def _draw(draw: Callable[..., None], tensor: Tensor, *arguments: Any, **options: Any) -> None:
    if tensor.dim() > 1 and tensor.element_size() > 1 and not arguments:
        largest = GAIN * math.sqrt(3 / max(1, tensor.shape[-1]))
        options = {"low": -largest, "high": largest} | options
    draw(tensor, *arguments, **options)


SEAMS = (
    Seam("vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights", hook=_load_weights),
    Seam("vllm.model_executor.model_loader.weight_utils:initialize_single_dummy_weight", hook=_draw),
)
