"""Moves a model's parts onto this library once vLLM has built it, and before it loads the weights.

vLLM has then made its own choice for every layer, so one that is not taken needs nothing undone.
"""

import hashlib
import importlib
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from . import (
    parts,
    vllm_attention,
    vllm_experts,
    vllm_flashmla,
    vllm_indexer,
    vllm_linear,
    vllm_mhc,
    vllm_settings,
    vllm_warm_up,
)
from .vllm_settings import why_switched_off

LOADER = "vllm.model_executor.model_loader.base_loader"
# Under this name the layers that were taken join the key of vLLM's compile cache.
TAKEN = "_SM12X_GEMM_LAYERS"

# A part's layers, the reason if none may be taken, and the function that takes one.
_Candidates = tuple[list[Any], str | None, Callable[[Any], str | None]]


class _Model:
    """Finds the candidates for each part, in a method of the part's name."""

    def __init__(self, model: torch.nn.Module, config: Any, loader: object, requantise: bool) -> None:
        # Vision and audio encoders only see many rows, and prewarm does not know their shapes.
        towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
        self.modules = [module for name, module in model.named_modules() if not f"{name}.".startswith(towers)]
        self.config, self.kernels, self.loader, self.requantise = config, config.kernel_config, loader, requantise
        self.why_unknown = vllm_settings.why_unknown(model)

    def _why_weights_stay(self, part: str, settings: dict[str, object]) -> str | None:
        reason = why_switched_off(part, settings) or self.why_unknown
        return reason or vllm_settings.why_weights_stay(self.config, self.loader)

    def moe(self) -> _Candidates:
        reason = self._why_weights_stay("moe", {"--moe-backend": self.kernels.moe_backend})
        if not importlib.import_module("vllm.envs").VLLM_MOE_USE_DEEP_GEMM:
            reason = "VLLM_MOE_USE_DEEP_GEMM is 0"
        return vllm_experts.layers_of(self.modules), reason, partial(vllm_experts.take, requantise=self.requantise)

    def linear(self) -> _Candidates:
        named = {
            f"the backend for {kind}": each for kind, each in (self.kernels.linear_backend_per_quant or {}).items()
        }
        reason = self._why_weights_stay("linear", {"--linear-backend": self.kernels.linear_backend} | named)
        take = partial(vllm_linear.take_quantised, requantise=self.requantise)
        return vllm_linear.layers_of(self.modules)[0], reason, take

    def bf16_linear(self) -> _Candidates:
        reason = self._why_weights_stay("bf16_linear", {"--linear-backend": self.kernels.linear_backend})
        return vllm_linear.layers_of(self.modules)[1], reason, vllm_linear.take_bf16

    def attention(self) -> _Candidates:
        """On SM12x it was taken before the model was built."""
        if vllm_settings.is_sm12x() or not hasattr(self.config.model_config.hf_text_config, "index_topk"):
            return [], None, vllm_flashmla.take
        if not (layers := vllm_flashmla.layers_of(self.modules)):
            return [None], "on this GPU only the FlashMLA backend of V3.2 and GLM is replaced", vllm_flashmla.take
        return layers, vllm_attention.why_attention_stays(self.config) or self.why_unknown, vllm_flashmla.take

    def topk(self) -> _Candidates:
        reason = why_switched_off("topk", {"sparse_indexer_topk_backend": self.kernels.sparse_indexer_topk_backend})
        reason = reason or self.why_unknown or vllm_settings.why_context_is_split(self.config)
        return vllm_indexer.layers_of(self.modules), reason, vllm_indexer.take

    def mhc(self) -> _Candidates:
        return vllm_mhc.layers_of(self.modules), why_switched_off("mhc") or self.why_unknown, vllm_mhc.take


class _Adoption:
    """What becomes of one model. A draft model gets its own."""

    def __init__(self, loader: object, requantise: bool) -> None:
        self.loader, self.requantise = loader, requantise
        self.report = parts.Report("vLLM")
        # This stands unless vLLM goes on to call `build` in the way that is known.
        self.level, self.remarks = logging.WARNING, ["The plugin did not see vLLM build it"]
        self.taken: list[bool] = []

    def _attempt(self, step: Callable[..., str | None], *arguments: Any) -> str | None:
        try:
            reason = step(*arguments)
        except Exception as error:  # a vLLM that differs from the tested one must still serve
            self.level = logging.WARNING
            return f"it could not be set up: {error!r}"
        if reason == parts.NOT_CACHED:
            self.level = logging.WARNING
        return reason

    def _take_part(self, found: _Model, part: str) -> None:
        layers, reason, take = getattr(found, part)()
        self.taken += [self.report.note(part, reason or self._attempt(take, layer)) for layer in layers]

    def _take_layers(self, model: torch.nn.Module, config: Any) -> None:
        found = _Model(model, config, self.loader, self.requantise)
        with vllm_warm_up.in_final_form():
            for part in ("moe", "linear", "bf16_linear", "attention", "topk", "mhc"):
                if failure := self._attempt(self._take_part, found, part):
                    self.report.note(part, failure)
        # A compiled graph holds each linear layer's kernel, which may change from run to run with our cache.
        variables = importlib.import_module("vllm.envs").environment_variables
        mark = hashlib.sha256(f"{variables.get(TAKEN, str)()} {self.taken}".encode()).hexdigest()
        variables[TAKEN] = lambda: mark

    def build(self, initialize_model: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        config, model_config = options.get("vllm_config"), options.get("model_config")
        fields = getattr(model_config, "hf_text_config", None)
        if config is None or fields is None:
            return initialize_model(*arguments, **options)
        self.level, self.remarks = logging.INFO, []
        excuse = self._attempt(vllm_settings.why_no_part, model_config)
        with ExitStack() as while_building:
            if not excuse and hasattr(fields, "index_topk") and vllm_settings.is_sm12x():
                self.report.note("attention", self._attempt(vllm_attention.take, config, while_building))
            model = initialize_model(*arguments, **options)
        if excuse := excuse or self._attempt(self._take_layers, model, config):
            self.remarks.append(f"It gets only DeepGEMM's calls, as {excuse}")
        if hasattr(fields, "index_n_heads") and (reason := self._attempt(vllm_warm_up.load_logits, fields)):
            self.remarks.append(f"The indexer's logits are not loaded: {reason}")
        return model


def hook_into(base_loader: ModuleType, requantise: bool, say: Callable[[int, str], None]) -> None:
    """Only `load_model` is hooked. vLLM's weight cache builds models too, for processes that expect vLLM's layouts."""
    load_model = base_loader.BaseModelLoader.load_model
    if not hasattr(base_loader, "initialize_model"):
        raise AttributeError(f"{LOADER} has no initialize_model")

    @wraps(load_model)
    def load_with_parts(loader: object, *arguments: Any, **options: Any) -> Any:
        adoption = _Adoption(loader, requantise)
        try:
            # It is looked up only now, since another plugin may have wrapped it.
            with patch.object(base_loader, "initialize_model", partial(adoption.build, base_loader.initialize_model)):
                return load_model(loader, *arguments, **options)
        finally:
            # If vLLM has failed for want of a part, this tells why that was not taken.
            say(adoption.level, ". ".join([adoption.report.line(), *adoption.remarks]))

    base_loader.BaseModelLoader.load_model = load_with_parts
