"""The sglang.srt.plugins entry point: which parts of a model to take, and the one line that says so.

Every choice is made after SGLang has built a model and before it loads the weights. The kernels can be loaded by then,
and a part that is left alone is exactly as it would be without the plugin.
"""

import importlib.metadata
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from .. import __version__
from ..base.environment import environment
from ..core.runtime import runtime_for
from ..core.support import is_supported
from . import alias, sglang_attention, sglang_experts, sglang_linears, sglang_mhc, sglang_warm_up
from . import sglang_seams as seams
from .parts import Report, why_unwanted

RELEASE = "1.0"
BUILDER = "sglang.srt.model_loader.loader._initialize_model"
# SGLang's models reach into their layers, each in ways of its own. The code of these is known to suit the parts.
ARCHITECTURES = (
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
# Other values wrap the layers, move their weights, or load weights that are already packed for SGLang's kernels.
TESTED: dict[str, tuple[object, ...]] = {
    "load_format": ("auto", "safetensors", "pt", "dummy"),
    "weight_cache_mode": ("off",),
    "cpu_offload_gb": (),
    "offload_group_size": (-1,),
    "enable_lora": (),
    "lora_paths": (),
    "enable_deterministic_inference": (),
    "enable_torch_compile": (),
    "enable_symm_mem": (),
    "enable_layernorm_sp": (),
    "enable_nvidia_megakernel": (),
}

LEFT = "leaves this model's layers to SGLang: "

logger = logging.getLogger("sm12x_gemm")

Take = Callable[[], str | None]  # takes over one layer, or changes nothing and says why


def _offers(model: seams.Model) -> Iterable[tuple[str, Take]]:
    """Each layer that a part could take."""
    for name, layer in model.root.named_modules():
        # A vision tower sees hundreds of rows at a time, and calls its layers in other ways.
        if "visual" in name.split("."):
            continue
        if hasattr(layer, "moe_runner_config") and hasattr(layer, "quant_method"):
            yield "moe", partial(sglang_experts.take, model, layer)
        elif part := sglang_linears.part_of(layer):
            yield part, partial(sglang_linears.take, model, layer)
        elif hasattr(layer, "hc_attn_fn"):
            yield "mhc", partial(sglang_mhc.take, model, layer)
    if hasattr(model.config.hf_config, "index_topk"):
        yield "attention", partial(sglang_attention.take_attention, model)
        yield "topk", partial(sglang_attention.take_topk, model)


def _why_no_part(root: torch.nn.Module, config: Any, device: torch.device) -> str | None:
    if not (answer := is_supported(device)):
        return answer.reason.rstrip(".")
    card = runtime_for(device).card
    if not card.is_sm12x and not card.is_hopper:
        return "the parts are for SM12x and Hopper"
    if card.is_hopper and not environment().takeover:
        return "on Hopper the parts need SM12X_GEMM_TAKEOVER=1"
    if not (version := importlib.metadata.version("sglang")).startswith(f"{RELEASE}."):
        raise seams.ChangedSeamError(f"the parts are written for SGLang {RELEASE}, and this is {version}")
    # V4.1 runs in V4's class, with other caches and other hyper-connections.
    if config.hf_config.model_type == "deepseek_v41":
        return "not tested with DeepSeek V4.1"
    if type(root).__name__ not in ARCHITECTURES:
        return f"not tested with {type(root).__name__}"
    return seams.why_untested(TESTED)


def _take_parts(root: torch.nn.Module, config: Any, attempt: Callable[[Take], str | None]) -> str:
    device = next(root.parameters()).device
    if reason := _why_no_part(root, config, device):
        return LEFT + reason
    report = Report("SGLang")
    # All are listed first, so that a failure to list them leaves the model whole.
    for part, take in list(_offers(seams.Model(root, config, device, runtime_for(device).card))):
        report.note(part, why_unwanted(part) or attempt(take))
    return report.line()


def _take_over(root: torch.nn.Module, model_config: Any) -> None:
    failures: list[Exception] = []

    def attempt(step: Take, lead: str = "") -> str | None:
        try:
            return step()
        except Exception as error:  # SGLang lets a hook's exception end the server
            failures.append(error)
            return lead + (str(error) if isinstance(error, seams.ChangedSeamError) else f"set-up failed: {error!r}")

    parts = attempt(lambda: _take_parts(root, model_config, attempt), LEFT)
    warm_up = attempt(sglang_warm_up.build_ahead, "DeepGEMM's calls may compile while serving: ")
    text = ". ".join(filter(None, (parts, warm_up)))
    logger.log(logging.WARNING if failures else logging.INFO, f"sm12x_gemm {__version__} {text}.")


def _build_and_take(build: Callable[..., torch.nn.Module], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    root = build(model_config, *args, **kwargs)
    alias.leave_padding()
    _take_over(root, model_config)
    return root


def register() -> None:
    """Runs in each of SGLang's processes. Only those that build a model go on to look at a GPU."""
    try:
        if environment().takeover is False:
            logger.info(f"sm12x_gemm {__version__} is not in use: SM12X_GEMM_TAKEOVER is 0.")
        else:
            seams.hook(seams.Seam(BUILDER, "model_config, load_config, quant_config", _build_and_take))
    except Exception as error:
        logger.warning(f"sm12x_gemm {__version__} leaves every part to SGLang: {error}")
