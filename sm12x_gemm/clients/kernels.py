"""Loads a layer's kernels before the engine loads its weights, or says why the layer can have none."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from ..base.environment import environment
from ..base.gpus import Gpu
from ..core import runtime as runtimes
from ..core import survey, warm_up
from ..core.build import CacheMissError
from ..core.problem import Problem
from ..ops.logits.problem import LogitsProblem

NOT_CACHED = "its kernels are not in the cache, and SM12X_GEMM_NO_COMPILE is set"
# With 64 and 128 heads the attention kernel lost to FlashMLA on an H100.
MOST_HEADS_BY_CHOICE = 32


def _load(problems_on: Callable[[Gpu], Iterable[Problem]]) -> str | None:
    try:
        runtime = runtimes.runtime_for(runtimes.current_device())
        for problem in problems_on(runtime.gpu):
            if need := problem.unmet_requirement():
                raise ValueError(f"there is no kernel for {problem.describe()}: {need}")
            warm_up.load(problem.batch_invariant() if environment().batch_invariant else problem, runtime)
    except CacheMissError:
        return NOT_CACHED
    except (TypeError, ValueError, NotImplementedError) as refusal:
        return str(refusal).rstrip(".")
    return None


def load_call(call: Callable[[], object]) -> str | None:
    """Loads the kernels that the library's calls in `call` need at every number of rows, or says why it cannot.

    The calls check their arguments and launch nothing. So a layer passes its real weights, and one row of anything.
    """
    return _load(partial(survey.problems_of, call))


def load_problems(problems: Iterable[Problem]) -> str | None:
    """As `load_call`, for a layer whose tensors do not exist yet."""
    return _load(lambda gpu: problems)


def load_experts(run: Callable[..., object], x: torch.Tensor, top_k: int) -> str | None:
    """As `load_call`, for an expert layer that `run(x, ids, weights)` calls."""
    ids, weights = (x.new_empty((len(x), top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    return load_call(lambda: run(x, ids, weights))


def prefill_logits(problem: Problem) -> Iterator[Problem]:
    """What follows paged logits. An engine captures decode steps as it starts, but the first prefill is a user's."""
    if isinstance(problem, LogitsProblem) and problem.page:
        yield replace(problem, page=0, next_n=1)
