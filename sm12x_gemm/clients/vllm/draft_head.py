"""The copy of the target's output layer that vLLM quantises for a draft model, once both models are loaded."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ...base.environment import environment
from .. import seams
from ..seams import Seam
from . import linear, warm_up
from .linear_adapters import QUANTISATION
from .log import say
from .model import Model

MODULE = f"{QUANTISATION}.online.lm_head"


def _build(model: Model, build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    head = build(*arguments, **options)
    with warm_up.in_final_form():
        reason = linear.why_not(model, head)
    if reason:
        say(logging.INFO, f"leaves the draft's lm_head to vLLM, as {reason}")
    else:
        linear.take(model, head)
    return head


def _copy(model: Model, copy: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with seams.hooked(Seam(f"{MODULE}:ParallelLMHead", hook=partial(_build, model))):
        return copy(*arguments, **options)


def expect(model: Model) -> None:
    """Call this as a model is offered. The copy has no trial, so on an untested release it stays vLLM's."""
    is_asked = getattr(model.config.speculative_config, "draft_lm_head_quantization", None)
    if is_asked and model.is_tested and linear.PART.name not in environment().disable:
        seams.hook(Seam(f"{MODULE}:_quantize_copy", "lm_head, quantization", partial(_copy, model)))
