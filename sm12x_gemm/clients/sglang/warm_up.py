"""Under `sm12x-gemm run`, builds the kernels of SGLang's DeepGEMM calls from the calls that it really makes.

SGLang's own warm-up sends float32 scales at every M, whatever layout its layers use, and sends no logits.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...base.gpus import Gpu
from ...core import warm_up
from ...core.problem import Problem
from ...ops.gemm.problem import GemmProblem
from .. import alias, kernels
from ..seams import Seam
from .hooks import hook
from .model import SRT, variable

WARM_UP = f"{SRT}.layers.deep_gemm_wrapper.compile_utils:_maybe_compile_deep_gemm_one_type_all"


def _served_later(problem: Problem, gpu: Gpu) -> Iterator[Problem]:
    # SGLang starts with small batches, and changes to the contiguous layout when the masked one grows too large.
    if isinstance(problem, GemmProblem) and problem.grouping == "masked":
        yield replace(problem, grouping="indexed")
    yield from kernels.prefill_logits(problem)


def _skip(theirs: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The real call follows at once, and loads the kernels for every M."""


def build_ahead() -> None:
    if alias.is_imported() and variable("SGLANG_JIT_DEEPGEMM_PRECOMPILE").get():
        if _served_later not in warm_up.predictors:
            warm_up.predictors.append(_served_later)
        hook(Seam(WARM_UP, "kernel_type, n, k, num_groups", _skip))
