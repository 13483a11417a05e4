"""Offers a model's layers to the parts once vLLM has built it, and before it loads the weights.

vLLM has then made its own choice for every layer, so one that is not taken needs nothing undone.
"""

import hashlib
import importlib
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import seams
from ..parts import Adoption, Part, first
from ..seams import Seam
from . import (
    attention,
    bf16_linear,
    draft_head,
    expert_block,
    expert_sizes,
    experts,
    flashmla,
    fusion,
    grouped_linear,
    linear,
    mhc,
    mla,
    reach,
    shards,
    token_bytes,
    topk,
    warm_up,
)
from .log import say
from .model import AFTER_READING, LOADER, Model, capability

BUILD = Seam(f"{LOADER}:initialize_model")
PARTS = (
    experts.PART,
    linear.PART,
    grouped_linear.PART,
    bf16_linear.PART,
    flashmla.PART,
    topk.PART,
    mhc.PART,
    mla.PART,
    fusion.PART,
    expert_block.PART,
)
# Under this name the layers that were taken join the key of vLLM's compile cache.
TAKEN = "_SM12X_GEMM_LAYERS"


def _why_no_part(version: str, model: Model) -> str | None:
    is_wide = model.dtype not in (torch.bfloat16, torch.float16)
    return reach.why_no_parts(version, capability()) or first(
        {f"the model's dtype is {model.dtype}, not bfloat16 or float16": is_wide}
    )


def _unless_kept(part: Part) -> Part:
    return replace(part, why_not=lambda model, layer: model.why_kept(layer) or part.why_not(model, layer))


class Load:
    """One call of vLLM's `load_model`, or with `is_dry` one model that is built on the meta device and never loaded."""

    def __init__(self, loader: object, requantise: bool, is_dry: bool = False) -> None:
        self.loader, self.requantise = loader, requantise
        self.version: str = importlib.import_module("vllm").__version__
        self.adoption = Adoption("vLLM", reach.is_tested(self.version), is_dry=is_dry)
        self.remarks, self.saw_build = self.adoption.report.remarks, False
        self.excuse: str | None = None  # why no part is offered

    def _take_layers(self, model: Model) -> None:
        with warm_up.in_final_form():
            for part in PARTS:
                self.adoption.offer(_unless_kept(part), model)
        # A compiled graph holds each linear layer's kernel, which may change from run to run with our cache.
        variables = importlib.import_module("vllm.envs").environment_variables
        mark = hashlib.sha256(f"{variables.get(TAKEN, str)()} {self.adoption.taken}".encode()).hexdigest()
        variables[TAKEN] = lambda: mark

    def _build_and_take(self, build: Callable[[], Any], model: Model) -> Any:
        self.excuse = self.adoption.attempt(_why_no_part, self.version, model)
        if self.excuse:
            self.remarks.append(f"It gets only DeepGEMM's calls, as {self.excuse}")
            return build()
        if not model.is_tested:
            self.remarks.append(f"vLLM {self.version} is untested, so a part runs only after a trial on a tiny layer")
        probes = attention.PROBES if self.adoption.offer(attention.PART, model) else ()
        if isinstance(for_shards := self.adoption.attempt(lambda: shards.hooks(model.config.quant_config)), str):
            self.remarks.append(f"Shards that vLLM refuses stay refused, as {for_shards}")
            for_shards = []
        with seams.hooked(*probes, *[expert_sizes.FINER_SCALES] * model.is_tested, *for_shards):
            model.root = build()
        self.adoption.attempt(draft_head.expect, model)
        if failure := self.adoption.attempt(self._take_layers, model):
            self.remarks.append(f"Not every layer was offered, as {failure}")
        if isinstance(share := self.adoption.attempt(token_bytes.share_taken, model, self.adoption), str):
            self.remarks.append(f"The share of the weights is not known, as {share}")
        else:
            self.adoption.report.share = share
        return model.root

    def build(self, initialize_model: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        config, model_config = options.get("vllm_config"), options.get("model_config")
        fields, build = getattr(model_config, "hf_text_config", None), partial(initialize_model, *arguments, **options)
        if config is None or fields is None:
            return build()
        self.saw_build, adoption = True, self.adoption
        try:
            root = self._build_and_take(
                build, Model(config, model_config, self.loader, self.requantise, adoption.is_tested)
            )
        except Exception:
            # vLLM may have failed for want of a part, and then the line tells why that was not taken.
            say(logging.WARNING, adoption.report.line())
            raise
        has_indexer = hasattr(fields, "index_n_heads") and hasattr(fields, "index_topk")
        if has_indexer and (reason := adoption.attempt(warm_up.load_logits, fields)):
            self.remarks.append(f"The indexer's logits are not loaded: {reason}")
        say(adoption.level, adoption.report.line())
        return root

    def after_reading(self, process_weights: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.adoption.watch.check()
        return process_weights(*arguments, **options)


def _load_model(
    requantise: bool, load_model: Callable[..., Any], loader: object, *arguments: Any, **options: Any
) -> Any:
    load = Load(loader, requantise)
    # Without the second seam the parts that need it are left, each with that reason.
    hooks = [
        replace(BUILD, hook=load.build),
        *[replace(AFTER_READING, hook=load.after_reading)] * AFTER_READING.exists(),
    ]
    try:
        with seams.hooked(*hooks):
            return load_model(loader, *arguments, **options)
    finally:
        if not load.saw_build:
            say(logging.WARNING, f"runs no part of this model, as it did not see {BUILD} build it")


def hook_in(requantise: bool) -> None:
    """Only `load_model` is hooked. vLLM's weight cache builds models too, for processes that expect vLLM's layouts."""
    try:
        BUILD.find()
        seams.hook(Seam(f"{LOADER}:BaseModelLoader.load_model", hook=partial(_load_model, requantise)))
    except seams.ChangedSeamError as error:
        say(logging.WARNING, f"gets only DeepGEMM's calls, as it cannot follow this vLLM's model loader: {error}")
