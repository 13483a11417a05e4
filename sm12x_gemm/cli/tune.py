"""Time the candidate plans on the local GPU, and store those that beat the default."""

import argparse
import sys
import time

import torch

from ..core import build, runtime, tuned_plans
from ..core.problem import Problem
from ..prewarm import inputs
from ..tuning import tuner
from ._inputs import inputs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    most_tokens = ("--max-m", "--max-num-batched-tokens")
    parser.add_argument(*most_tokens, type=inputs.count, default=8192, metavar="N", help="most tokens in a step (8192)")
    parser.add_argument("--output", type=inputs.file, metavar="FILE", help="default: the tuning file that calls read")


def _spans(wanted: inputs.Inputs, gpu_runtime: runtime.Runtime, max_m: int) -> dict[Problem, list[tuner.Span]]:
    spans = {}
    for item in wanted.work(gpu_runtime.card, gpu_runtime.profile):
        if item.served and item.problem.is_tunable:
            if tuner.can_tune(item.problem):
                spans[item.problem] = list(tuner.spans(item.problem, max_m, gpu_runtime.profile))
            else:
                print(f"{item.problem.describe()}: this form of the call is not tuned")
    return spans


def _report(span: tuner.Span, result: tuner.Result) -> None:
    rows = f"{span.rows[0]}-{span.rows[-1]}" + (f"/{span.rows.step}" if span.rows.step > 1 else "")
    verdict = f"tuned from m={result.from_m}" if result.plan else "default kept"
    times = f"{result.default_us:9.1f} -> {result.tuned_us:9.1f} us {result.default_us / result.tuned_us:5.2f}x"
    print(f"  m {rows:18}{times}  {verdict}", flush=True)
    for plan, reason in result.wrong.items():
        print(f"WRONG RESULT, please report it: {plan}: {reason}", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    start, wanted, device = time.perf_counter(), inputs_of(args), runtime.current_device()
    gpu_runtime = runtime.runtime_for(device)
    file = args.output or tuned_plans.FILE.path() or build.required_cache_dir()
    tuned_plans.FILE.update(file)  # fails now, not after the work, if it cannot be read or written

    work = _spans(wanted, gpu_runtime, args.max_m)
    gpu_runtime.build_probes()
    gpu = gpu_runtime.clamped(gpu_runtime.gpu)
    if gpu.emulated_on:
        print(f"EMULATED: these are not {gpu.name}'s speeds, and what is stored is never used on that card.")
    tried = {plan for spans in work.values() for span in spans for plan in span.plans(gpu)}
    build.build_all((plan.source(gpu_runtime.target) for plan in tried), args.jobs, progress=True)

    results = []
    for problem, spans in work.items():
        print(problem.describe())
        choices, outdated = [], []
        for span in spans:
            try:
                results.append(result := tuner.tune(span, gpu, device))
            except torch.OutOfMemoryError:
                print(f"  m {span.rows[0]} and up: not tuned, as the GPU has too little free memory")
                break
            _report(span, result)
            outdated.append((gpu.stored_name, span.top))
            if not gpu.emulated_on:  # an older choice under ARCH:SMS would come back wherever the default has won
                outdated.append((gpu.name_by_size, span.top))
            if result.plan:
                plan = tuned_plans.plan_to_json(result.plan)
                choices.append(tuned_plans.Choice(gpu.stored_name, span.top, result.from_m, plan))
        tuned_plans.FILE.update(file, choices, outdated)
    improved = sum(result.plan is not None for result in results)
    seconds = time.perf_counter() - start
    print(f"{gpu.stored_name}: {improved} of {len(results)} ranges improved, in {seconds:.0f} s: {file}")
    return int(any(result.wrong for result in results))
