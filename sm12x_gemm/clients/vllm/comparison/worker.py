"""What the comparison adds to each of vLLM's workers, with or without the plugin."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ... import seams
from ...seams import Seam
from .. import plugin
from . import random_weights

NOT_LOADED = "vLLM did not load it. Install it with pip beside vLLM, and name it in VLLM_PLUGINS if that is set"
# The GPU waits this many cycles before what is timed, while the host queues all of that.
STEP_HEAD_START, GRAPH_HEAD_START = 20_000_000, 1_000_000

Span = tuple[Any, Any]  # two CUDA events

_lines: list[str] = []  # the plugin's, about the model and then about any draft model
_steps: list[tuple[Span, list[Span]]] = []
_timing = ExitStack()


def _note(record: logging.LogRecord) -> bool:
    if " runs " in (line := record.getMessage()):
        _lines.append(line)
    return True


def _timed(spans: list[Span], head_start: int, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(head_start)  # type: ignore[no-untyped-call]
    begin.record()
    result = work(*arguments, **options)
    end.record()
    spans.append((begin, end))
    return result


def _timed_step(execute_model: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    whole: list[Span] = []
    graphs: list[Span] = []
    with seams.hooked(Seam("torch.cuda:CUDAGraph.replay", hook=partial(_timed, graphs, GRAPH_HEAD_START))):
        result = _timed(whole, STEP_HEAD_START, execute_model, *arguments, **options)
    _steps.append((whole[0], graphs))
    return result


def _microseconds(*spans: Span) -> float:
    return float(sum(1e3 * begin.elapsed_time(end) for begin, end in spans))


class Extension:
    """vLLM makes this a base of its worker's class, and calls the first method before it loads the model."""

    vllm_config: Any
    model_runner: Any

    def init_worker_extension(self) -> None:
        log = logging.getLogger("vllm.sm12x_gemm")
        log.setLevel(logging.INFO)
        log.addFilter(_note)
        if self.vllm_config.load_config.load_format == "dummy":
            seams.hook(*random_weights.SEAMS)

    def sm12x_describe(self) -> dict[str, Any]:
        digest = hashlib.sha256(repr(random_weights.filled).encode()).hexdigest() if random_weights.filled else None
        return {
            "gpu": torch.cuda.get_device_name(),
            "plugin": plugin.why_not_in_use or (_lines[0] if _lines else NOT_LOADED),
            "is_plugin_in_use": bool(_lines) and not plugin.why_not_in_use,
            "random_weights": digest,
        }

    def sm12x_start_timing(self) -> None:
        """With few layers a step waits for the host, so only the GPU's own time tells how fast they are."""
        step = Seam(f"{Seam.class_of(self.model_runner).target}.execute_model", hook=_timed_step)
        _steps.clear()
        _timing.enter_context(seams.hooked(step))

    def sm12x_stop_timing(self) -> list[tuple[float, float]]:
        """The microseconds of each step since the start: in all, and in its CUDA graphs."""
        _timing.close()
        torch.cuda.synchronize()
        return [(_microseconds(whole), _microseconds(*graphs)) for whole, graphs in _steps]
