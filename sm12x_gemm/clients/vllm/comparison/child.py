"""The process that starts vLLM's engine, configured as `vllm serve` would have it, and measures it."""

import importlib
import pickle
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....base.environment import environment
from .. import flags
from . import Engine, Run, Setup
from .workloads import LEAST_MODEL_LENGTH, DoesNotFitError, Workloads

EXTENSION = f"{__package__}.worker.Extension"


def engine_args(setup: Setup) -> Any:
    """Raises ValueError for flags that vLLM refuses, or that do not go with the command's."""
    args = flags.engine_args(setup.model, setup.flags)
    is_dummy = args.load_format == "dummy"
    if args.worker_extension_cls:
        raise ValueError("compare needs --worker-extension-cls for itself")
    if setup.is_reduced and not is_dummy:
        raise ValueError("--layers and --share change the model, so they need --load-format dummy")
    if setup.is_reduced and (args.pipeline_parallel_size > 1 or args.speculative_config):
        raise ValueError("--layers and --share time the layers of one model, with no pipeline and no drafts")
    args.worker_extension_cls, args.disable_log_stats = EXTENSION, True
    if is_dummy:  # there may be no file but the configuration
        args.skip_tokenizer_init = args.language_model_only = True
    return args


def _described(engine: Any, workloads: Workloads, seconds: float) -> Engine:
    config = engine.vllm_config
    return Engine(
        start_seconds=seconds,
        ranks=config.parallel_config.world_size,
        architecture=config.model_config.architecture,
        quantisation=config.model_config.quantization,
        layers=workloads.layers,
        drafts=config.speculative_config and config.speculative_config.method,
        prompt_tokens=workloads.prompt_tokens,
        prefill_tokens=workloads.prefill_tokens,
        **engine.collective_rpc("sm12x_describe")[0],
    )


def measure(setup: Setup, run: Run, tell: Callable[[], None], needs_plugin: bool) -> None:
    """Fills in `run`, and calls `tell` before each thing that takes time."""
    began = time.perf_counter()
    kind = importlib.import_module("vllm.v1.engine.llm_engine").LLMEngine
    as_server = importlib.import_module("vllm.usage.usage_lib").UsageContext.OPENAI_API_SERVER
    run.is_refused = True
    args = engine_args(setup)
    run.is_refused = False
    engine = kind.from_engine_args(args, as_server)
    seconds = time.perf_counter() - began
    if (length := engine.vllm_config.model_config.max_model_len) < LEAST_MODEL_LENGTH:
        run.is_refused = True
        raise ValueError(f"--max-model-len is {length}, but compare needs {LEAST_MODEL_LENGTH} or more")
    workloads = Workloads(engine, setup.is_reduced)
    run.engine = _described(engine, workloads, seconds)
    if needs_plugin and not run.engine.is_plugin_in_use:
        run.is_refused = True
        raise ValueError(f"there is nothing to compare, as sm12x_gemm is not in use: {run.engine.plugin}")
    for case in setup.cases:
        run.doing = f"timing {case}"
        tell()
        try:
            run.timings[case] = workloads.time(case)
        except DoesNotFitError as error:
            run.skipped[case] = str(error)
    run.doing = "scoring a text"
    tell()
    run.scores = workloads.scores(setup.continuation)


def main(folder: str) -> None:
    """The folder has the Setup, and gets the Run. The parent ends this process once that is over."""
    run = Run()

    def tell() -> None:
        (unfinished := Path(folder, "unfinished")).write_bytes(pickle.dumps(run))
        unfinished.replace(Path(folder, "run"))

    try:
        measure(pickle.loads(Path(folder, "setup").read_bytes()), run, tell, environment().takeover is True)
    except Exception as error:
        traceback.print_exc()
        run.is_refused &= isinstance(error, ValueError)
        run.failure = str(error) if run.is_refused else f"{type(error).__name__}: {error}"
    run.is_over = True
    tell()
