"""What every engine's plugin shares: which parts of a model it may take, their kernels, and the start-up line."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.environment import PARTS, environment
from ..base.gpus import Gpu
from ..core import runtime as runtimes
from ..core import survey, warm_up
from ..core.build import CacheMissError
from ..core.problem import Problem
from ..ops.logits.problem import LogitsProblem

NOT_CACHED = "its kernels are not in the cache, and SM12X_GEMM_NO_COMPILE is set"
# With 64 and 128 heads the attention kernel lost to FlashMLA on an H100.
MOST_HEADS_BY_CHOICE = 32


def why_unwanted(part: str, settings: dict[str, object] | None = None) -> str | None:
    """Why the user wants `part` left to the engine, if so. `settings` has the engine's own, as {"--flag": value}."""
    if part in environment().disable:
        return "SM12X_GEMM_DISABLE names it"
    for name, value in (settings or {}).items():
        if value is not None and str(value).strip().lower() not in ("", "auto"):
            return f"{name} is {value}"
    return None


def _load(problems_on: Callable[[Gpu], Iterable[Problem]], device: torch.device) -> str | None:
    try:
        runtime = runtimes.runtime_for(device)
        for problem in problems_on(runtime.gpu):
            if need := problem.unmet_requirement():
                raise ValueError(f"there is no kernel for {problem.describe()}: {need}")
            warm_up.load(problem.batch_invariant() if environment().batch_invariant else problem, runtime)
    except CacheMissError:
        return NOT_CACHED
    except (TypeError, ValueError, NotImplementedError) as refusal:
        return str(refusal).rstrip(".")
    return None


def load_kernels(call: Callable[[], object]) -> str | None:
    """Loads the kernels that the library's calls in `call` need at every number of rows, or says why it cannot.

    The calls check their arguments and launch nothing. So a layer passes its real weights, and one row of anything.
    """
    return _load(partial(survey.problems_of, call), runtimes.current_device())


def load_problems(problems: Iterable[Problem], device: torch.device) -> str | None:
    """As `load_kernels`, for a layer whose tensors do not exist yet."""
    return _load(lambda gpu: problems, device)


def expert_weights(layer: Any, names: tuple[str, ...]) -> tuple[Any, Any]:
    """The two weights of `moe`, from the parameters whose `names` follow "w13_" and "w2_".

    Look them up at each call, because a reload may replace them.
    """
    w13, w2 = (tuple(getattr(layer, f"{half}_{name}") for name in names) for half in ("w13", "w2"))
    return (w13, w2) if len(names) > 1 else (w13[0], w2[0])


def load_experts(run: Callable[[Tensor, Tensor, Tensor], object], x: Tensor, top_k: int) -> str | None:
    """As `load_kernels`, for an expert layer that `run(x, ids, weights)` calls."""
    ids, weights = (x.new_empty((len(x), top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    return load_kernels(lambda: run(x, ids, weights))


def prefill_logits(problem: Problem) -> Iterator[Problem]:
    """What follows paged logits. An engine captures decode steps as it starts, but the first prefill is a user's."""
    if isinstance(problem, LogitsProblem) and problem.page:
        yield replace(problem, page=0, next_n=1)


class Report:
    """Which layers of each part run here, and why the others stay with the engine."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.outcomes: dict[str, Counter[str | None]] = {part: Counter() for part in PARTS}

    def note(self, part: str, reason: str | None) -> bool:
        """Counts one layer as ours, or as the engine's if there is a reason. Returns whether it is ours."""
        self.outcomes[part][reason] += 1
        return reason is None

    def line(self) -> str:
        """Such as "runs moe, linear (3 of 4 layers). Left to vLLM: linear (why); topk, mhc (why)". No full stop."""
        ours: list[str] = []
        left: dict[str, list[str]] = {}
        for part, outcomes in self.outcomes.items():
            if taken := outcomes[None]:
                ours.append(part if taken == outcomes.total() else f"{part} ({taken} of {outcomes.total()} layers)")
            for reason in filter(None, outcomes):
                left.setdefault(reason, []).append(part)
        text = f"runs {', '.join(ours) or 'no part of this model'}"
        reasons = "; ".join(f"{', '.join(parts)} ({reason})" for reason, parts in left.items())
        return f"{text}. Left to {self.engine}: {reasons}" if left else text
