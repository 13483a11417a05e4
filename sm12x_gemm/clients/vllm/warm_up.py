"""What vLLM sends while it serves, given what it sends while it starts."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...base.formats import FLOAT32_ROWS, ScaleFormat
from ...base.gpus import Gpu
from ...core import runtime, warm_up
from ...core.problem import Problem
from ...ops.gemm.problem import GemmProblem
from ...ops.logits.problem import LogitsProblem
from ...prewarm.layouts import Serving, as_sent
from .. import kernels

# The problems of the layers that the plugin has taken. No other form of them follows.
_final: set[Problem] = set()


def _served_later(problem: Problem, gpu: Gpu) -> Iterator[Problem]:
    if problem.for_any_m() in _final:
        return
    # vLLM's warm-up sends float32 activation scales and the index layout, whatever its layers use.
    if isinstance(problem, GemmProblem) and problem.sfa == FLOAT32_ROWS and problem.grouping in ("dense", "indexed"):
        # vLLM may set this from the checkpoint, after the plugin has run.
        packs = not gpu.is_hopper and importlib.import_module("vllm.envs").VLLM_USE_DEEP_GEMM_E8M0
        forms = [problem, replace(problem, sfa=ScaleFormat("packed", 1, 128))] if packs else [problem]
        sums = problem.grouping == "indexed" and not gpu.is_sm12x
        yield from (replace(form, grouping="psum") if sums else form for form in forms)
    yield from kernels.prefill_logits(problem)


def build_ahead(wanted: bool) -> None:
    """Makes the first call of each layer, which comes while vLLM starts, load all that serving that layer needs."""
    warm_up.predictors[:] = [each for each in warm_up.predictors if each is not _served_later] + [
        _served_later
    ] * wanted
    _final.clear()


@contextmanager
def in_final_form() -> Iterator[None]:
    """Around the loading of kernels for calls that will come just as they are."""
    warm = runtime.runtime_for(runtime.current_device()).warm
    earlier = set(warm)
    yield
    _final.update(warm.keys() - earlier)


@contextmanager
def nothing_ahead() -> Iterator[None]:
    """Around calls that serving will not repeat, which then load only the kernels that they launch."""
    predictors, warm_up.predictors[:] = list(warm_up.predictors), []
    try:
        yield
    finally:
        warm_up.predictors[:] = predictors


def load_logits(text_config: Any) -> str | None:
    """With --enforce-eager nothing calls these kernels before the first request. Returns why they were not loaded."""
    if _served_later not in warm_up.predictors:
        return None
    gpu = runtime.runtime_for(runtime.current_device()).gpu
    problem = LogitsProblem(text_config.index_n_heads, text_config.index_head_dim)
    work = as_sent(problem, "indexer", Serving(gpu, gpu, every_layout=False))
    return kernels.load_problems([each.problem for each in work])
