"""The tiny layers on which the vLLM plugin tries its parts in an untested release: their sizes and their problems.

The trials of attention, top-k and mHC have the model's own sizes, and so need no other kernels.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..base.formats import ScaleFormat
from ..base.gpus import Gpu
from ..core import survey
from ..ops.linear.calls import linear
from ..ops.moe.calls import moe
from ..weights.crossing import quantize_input_for
from ..weights.schemes import SCHEMES, Scheme
from .layers import Model
from .layouts import Work

# vLLM's backends all take experts of these sizes without padding. A linear layer has PARTS x WIDTH rows.
HIDDEN, WIDTH, PARTS, EXPERTS, TOP_K = 256, 128, 3, 4, 2
# DeepSeek V4's linear layers keep their scales as bytes.
FP8_WITH_BYTES = replace(SCHEMES["fp8"], scales=ScaleFormat("e8m0", 128, 128))
NAME = "trial layers"


def _schemes(model: Model) -> tuple[list[Scheme], list[Scheme]]:
    """Those that the plugin may try for this model's linear layers, and for its experts."""
    quantised = [SCHEMES[name] for name in ("fp8", "nvfp4") if SCHEMES[name] in model.quantisation.formats]
    has_bytes = model.quantisation.is_ue8m0 and "o_lora_rank" in model.config
    has_mxfp4 = model.expert_type == "e2m1" or SCHEMES["mxfp4"] in model.quantisation.formats
    shared = [*quantised, SCHEMES["bf16"]]
    return shared + [FP8_WITH_BYTES] * has_bytes, (shared + [SCHEMES["mxfp4"]] * has_mxfp4) * bool(model.expert_count)


def _ways(schemes: list[Scheme]) -> Iterator[tuple[Scheme, Any]]:
    """Each scheme with its `quantize_input`. FP8 declares quantised tokens and bf16 does not, but FP4 may do either."""
    for scheme in schemes:
        for declares in {"fp8": [True], "bf16": [False]}.get(scheme.format.name, [True, False]):
            yield scheme, quantize_input_for(declares)


def trial_work(model: Model, gpu: Gpu) -> list[Work]:
    if not model.quantisation.is_known:
        return []
    x = torch.empty((1, HIDDEN), dtype=torch.bfloat16, device="meta")
    ids, weights = (x.new_empty((1, TOP_K), dtype=dtype) for dtype in (torch.int32, torch.float32))
    of_linear, of_experts = _schemes(model)

    def calls() -> None:
        for scheme, quantize_input in _ways(of_linear):
            linear(x, scheme.on_meta((PARTS * WIDTH, HIDDEN)), quantize_input=quantize_input)
        for scheme, quantize_input in _ways(of_experts):
            w13, w2 = scheme.on_meta((EXPERTS, 2 * WIDTH, HIDDEN)), scheme.on_meta((EXPERTS, HIDDEN, WIDTH))
            moe(x, w13, w2, ids, weights, quantize_input=quantize_input)

    return [Work(NAME, problem, served=False) for problem in survey.problems_of(calls, gpu)]
