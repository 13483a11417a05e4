"""The sglang.srt.plugins entry point: which parts of a model to take, and the one line that says so.

Every choice is made after SGLang has built a model and before it loads the weights. The kernels can be loaded by then,
and a part that is left alone is exactly as it would be without the plugin.
"""

import importlib.metadata
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ... import __version__
from ...base.environment import environment
from ...core.support import is_supported
from .. import alias, seams
from ..missing import Watch
from ..parts import Adoption
from ..seams import ChangedSeamError, Seam
from . import attention, bf16_linear, experts, linear, mhc, reach, shards, topk, warm_up
from .hooks import hook
from .model import SRT, Model, variable, why_unread, why_untested

PARTS = (experts.PART, linear.PART, bf16_linear.PART, attention.PART, topk.PART, mhc.PART)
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

logger = logging.getLogger("sm12x_gemm")
# For each model that has yet to be loaded, the tensors that its load must write.
_watches: WeakKeyDictionary[torch.nn.Module, Watch] = WeakKeyDictionary()


def _why_no_part(device: torch.device) -> str | None:
    if not (answer := is_supported(device)):
        return answer.reason.rstrip(".")
    if reason := reach.why_not_this_gpu(torch.cuda.get_device_capability(device)):
        return reason
    if reason := reach.why_not_this_release(importlib.metadata.version("sglang")):
        raise ChangedSeamError(reason)
    return why_untested(TESTED)


def _take_parts(adoption: Adoption, root: torch.nn.Module, config: Any) -> str | None:
    """Returns why no part was offered, if none was."""
    device = next(root.parameters()).device
    if reason := _why_no_part(device):
        return reason
    hook(AFTER_READING)
    adoption.wants_pdl = variable("SGLANG_DEEPGEMM_PDL").get()
    _watches[root] = adoption.watch
    model = Model(root, config, device, torch.cuda.get_device_capability(device))
    for part in PARTS:
        adoption.offer(part, model)
    return None


def _shard_hooks(config: Any) -> list[Seam]:
    """SGLang builds a model with its GPU as torch's default device."""
    is_offered = not (_why_no_part(torch.get_default_device()) or why_unread(config, config.hf_config.architectures[0]))
    return shards.hooks() if is_offered else []


def _build_and_take(build: Callable[..., torch.nn.Module], model_config: Any, *arguments: Any, **options: Any) -> Any:
    adoption = Adoption("SGLang")
    wanted = adoption.attempt(_shard_hooks, model_config)
    with seams.hooked(*() if isinstance(wanted, str) else wanted):
        root = build(model_config, *arguments, **options)
    alias.leave_padding()
    excuse = adoption.attempt(_take_parts, adoption, root, model_config)
    sentences = [f"leaves this model's layers to SGLang: {excuse}" if excuse else adoption.report.line()]
    if failure := adoption.attempt(warm_up.build_ahead):
        sentences.append(f"DeepGEMM's calls may compile while serving: {failure}")
    logger.log(adoption.level, f"sm12x_gemm {__version__} {'. '.join(sentences)}.")
    shards.require_taken(root, adoption.taken)
    return root


def _check_the_load(postprocess: Callable[..., None], model: torch.nn.Module, target_device: torch.device) -> None:
    if watch := _watches.pop(model, None):
        watch.check()
    postprocess(model, target_device)


LOADER = f"{SRT}.model_loader.loader"
BUILD = Seam(f"{LOADER}:_initialize_model", "model_config, load_config, quant_config", _build_and_take)
AFTER_READING = Seam(f"{LOADER}:DefaultModelLoader.postprocess_weights", "model, target_device", _check_the_load)


def register() -> None:
    """Runs in each of SGLang's processes. Only those that build a model go on to look at a GPU."""
    try:
        if environment().takeover is False:
            logger.info(f"sm12x_gemm {__version__} is not in use: SM12X_GEMM_TAKEOVER is 0.")
        else:
            hook(BUILD)
    except Exception as error:
        logger.warning(f"sm12x_gemm {__version__} leaves every part to SGLang: {error}")
