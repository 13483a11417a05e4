"""Compile every kernel that a model, a recorded run or a weight shape needs. No GPU is required."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..base.environment import environment
from ..base.gpus import GPUS, MAX_CLUSTER, Gpu, gpus_named
from ..core import build, calibration, clusters, planner, probe, runtime, tuned_plans
from ..core.plan import Target
from ..jit.source import Source
from ..prewarm import inputs
from . import _serving
from ._inputs import INFERRED, inputs_of


@dataclass(frozen=True, slots=True)
class Row:
    gpu: str
    name: str
    problem: str
    sources: list[Source]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    names = f"{', '.join(GPUS)}, or ARCH:SMS as in sm_120:48"
    parser.add_argument("--gpu", action="append", metavar="NAME", help=f"{names}; repeatable (default: the local GPU)")
    parser.add_argument("--dry-run", action="store_true", help="list the work and compile nothing")
    parser.add_argument("--json", action="store_true", help="print the summary as a JSON object")


def _cards(args: argparse.Namespace) -> Iterator[tuple[Gpu, Target, int]]:
    """Each card, what its kernels are compiled for, and the largest cluster that it can launch."""
    if args.gpu:
        named = dict.fromkeys(card for name in args.gpu for card in gpus_named(name))
        yield from ((card, Target.of(card.arch), MAX_CLUSTER) for card in named)
        return
    if not torch.cuda.is_available():
        raise ValueError(f"no GPU is visible, so name the one that will serve: --gpu {' | '.join(GPUS)} | sm_120:SMS")
    gpu_runtime = runtime.runtime_for(runtime.current_device())
    if args.dry_run:
        yield gpu_runtime.card, Target.of(gpu_runtime.card.arch), MAX_CLUSTER
    else:
        # The probes' verdicts on the card itself decide which instructions and clusters its kernels use.
        gpu_runtime.build_probes()
        yield gpu_runtime.card, gpu_runtime.target, gpu_runtime.max_cluster


def _rows(wanted: inputs.Inputs, card: Gpu, target: Target, max_cluster: int) -> Iterator[Row]:
    gpu = (environment().emulate or card).run_on(card)
    # The default plans are built beside the calibrated ones, since the file or its device may not be the server's.
    figures = [gpu, *calibration.all_applied(gpu)]
    figures += [replace(each, max_cluster=max_cluster) for each in figures if max_cluster < each.max_cluster]
    work, has_clusters = wanted.work(card, gpu), False
    for item in work:
        planned = [plan for each in figures for plan in planner.all_plans(item.problem, each)]
        needed = dict.fromkeys((*planned, *tuned_plans.all_tuned(item.problem, gpu)))
        has_clusters |= any(plan.cluster > 1 for plan in needed)
        yield Row(card.name, item.name, item.problem.describe(), [plan.source(target) for plan in needed])
    if work and card.is_sm12x:
        yield Row(card.name, "start-up", "instruction probe", [probe.source(card.arch)])
    if has_clusters:
        yield Row(card.name, "start-up", "cluster probe", [clusters.source(card.arch)])


def _list(rows: list[Row], as_json: bool) -> None:
    missing = {source: not build.cached(source) for row in rows for source in row.sources}
    counts = {"compiled": 0, "cached": len(missing) - sum(missing.values()), "missing": sum(missing.values())}
    if as_json:
        work = [{"gpu": r.gpu, "name": r.name, "problem": r.problem, "kernels": len(r.sources)} for r in rows]
        print(json.dumps(counts | {"work": work}))
        return
    for row in rows:
        absent = sum(missing[source] for source in row.sources)
        print(f"{row.gpu:16} {row.name:28} {row.problem:58} {len(row.sources):2} kernels, {absent} to compile")
    print(f"{counts['missing']} kernels to compile, {counts['cached']} already cached")


def run(args: argparse.Namespace) -> int:
    start, wanted, root = time.perf_counter(), inputs_of(args), build.required_cache_dir()
    rows = [row for card in _cards(args) for row in _rows(wanted, *card)]
    if args.model and rows and not _serving.has_vllm():
        print(f"vLLM is not installed here, {INFERRED}.", file=sys.stderr)
    if any(getattr(environment(), name) for name in ("kernel", "tile", "stages", "split")):
        warnings.warn("plans forced by SM12X_GEMM_KERNEL, _TILE, _STAGES or _SPLIT are not prewarmed", stacklevel=1)
    if args.dry_run:
        _list(rows, args.json)
        return 0
    counts = build.build_all((source for row in rows for source in row.sources), args.jobs, progress=True)
    if counts.unsaved:
        raise ValueError(f"{counts.unsaved} kernels could not be saved in {root}")
    seconds, gpus = time.perf_counter() - start, list(dict.fromkeys(row.gpu for row in rows))
    if args.json:
        summary = {"compiled": counts.compiled, "cached": counts.cached, "seconds": round(seconds, 1)}
        print(json.dumps(summary | {"gpus": gpus, "cache_dir": str(root)}))
    elif rows:
        print(
            f"{', '.join(gpus)}: {counts.compiled} compiled, {counts.cached} already cached, in {seconds:.1f} s: {root}"
        )
    return 0
