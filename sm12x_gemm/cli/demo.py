"""Run, check and time the three main operations at DeepSeek-V3.2's sizes. With no GPU, compile them."""

import argparse
import time

import torch

from .. import bench, testing
from ..base.environment import environment
from ..base.gpus import GPUS, SM12X_NAMES
from ..core import build, planner, runtime
from ..core.plan import Target
from ..core.problem import Problem
from ..ops.gemm.problem import GemmProblem
from ..ops.logits.problem import LogitsProblem, ScheduleProblem

ATTENTION, EXPERT = (7168, 16384), (4096, 7168)  # N and K of the output projection, and of an expert's gate and up
DECODE, PREFILL, EXPERTS, EXPERT_ROWS, REQUESTS, KEYS, HEADS = 16, 4096, 32, 4, 64, 8192, 64

PROBLEMS: tuple[Problem, ...] = (
    GemmProblem(DECODE, *ATTENTION),
    GemmProblem(PREFILL, *ATTENTION),
    GemmProblem(EXPERT_ROWS, *EXPERT, grouping="masked", groups=EXPERTS),
    ScheduleProblem(),
    LogitsProblem(HEADS, page=64),
)


def cases() -> list[tuple[str, bench.Benchmark]]:
    return [
        ("fp8_gemm_nt", bench.Dense(DECODE, *ATTENTION)),
        ("fp8_gemm_nt", bench.Dense(PREFILL, *ATTENTION)),
        ("m_grouped_gemm_masked", bench.Masked(EXPERTS, EXPERT_ROWS, *EXPERT)),
        ("fp8_paged_mqa_logits", bench.Paged((KEYS,) * REQUESTS, heads=HEADS)),
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _compile_only() -> int:
    print("No CUDA GPU is visible. Compiling the FP8 GEMM, masked grouped GEMM and paged MQA logits for SM12x instead.")
    for gpu in (GPUS[name] for name in SM12X_NAMES):
        start = time.perf_counter()
        counts = build.build_all(planner.plan(problem, gpu).source(Target.of(gpu.arch)) for problem in PROBLEMS)
        took = time.perf_counter() - start
        print(f"{gpu.name:14}{gpu.arch}  {counts.compiled} compiled, {counts.cached} already cached, in {took:.1f} s")
    print("The kernels were only compiled: nothing was run, checked or timed.")
    return 0


def _run_on(device: torch.device) -> int:
    gpu_runtime = runtime.runtime_for(device)
    emulated = f", emulating {gpu_runtime.gpu.name}: these are not that card's speeds" if environment().emulate else ""
    print(f"{gpu_runtime.device.name}{emulated}")
    print(f"{'call':23}{'case':26}{'us':>8}{'GB/s':>7}{'TFLOPS':>8}  against float64")
    status, remaining = 0, cases()
    while remaining:
        name, case = remaining.pop(0)  # so that one case's operands are freed before the next one's are made
        try:
            case.check()
            verdict = "ok"
        except testing.Mismatch as error:
            status, verdict = 1, f"WRONG: {error}"
        us = case.time(pdl=True)
        rates = f"{case.moved_bytes / us / 1e3:7.0f}{case.flops / us / 1e6:8.1f}"
        print(f"{name:23}{case.label:26}{us:8.1f}{rates}  {verdict}", flush=True)
    return status


def run(args: argparse.Namespace) -> int:
    return _run_on(runtime.current_device()) if torch.cuda.is_available() else _compile_only()
