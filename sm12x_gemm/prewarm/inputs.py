"""The options that prewarm and tune share, and the work that they describe."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..base.environment import environment, parse_pair
from ..base.gpus import Gpu
from ..core import manifest
from ..core.problem import Problem
from ..ops.gemm.problem import GemmProblem
from ..weights.schemes import SCHEMES
from . import config
from .attention import absorbed_layers, attention_layers
from .calls import in_every_scale_type, linear_problems
from .checkpoint import Checkpoint
from .layers import Layer, Model, Parallel
from .layouts import Serving, Work, as_sent
from .trials import trial_work

MAX_COUNT = 1 << 16


def count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_COUNT}")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    if (shape := parse_pair(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK, as in 2112x7168")
    return shape


def file(text: str) -> Path:
    return Path(os.path.expanduser(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # The later spellings are vLLM's and SGLang's, so that flags can be copied from the command that serves.
    add("--model", "--model-path", metavar="PATH", help="a config.json, a model's folder or a Hugging Face id")
    for short, kind, meaning in (
        ("tp", "tensor", "the model's tensor-parallel size"),
        ("dp", "data", "its data-parallel size, over which experts are spread too"),
        ("pp", "pipeline", "its pipeline-parallel size, which changes no kernel"),
    ):
        flags = (f"--{short}", f"-{short}", f"--{kind}-parallel-size", f"--{short}-size")
        add(*flags, type=count, default=1, metavar="N", help=meaning)
    add("--ep", "-ep", "--enable-expert-parallel", action="store_true", help="each rank holds whole experts")
    add("--all-layouts", action="store_true", help="also the scale layouts that other clients and settings send")
    add("--gemm", type=_shape, action="append", default=[], metavar="NxK", help="an FP8 weight's shape; repeatable")
    add(
        "--manifest",
        type=file,
        action="append",
        default=[],
        metavar="FILE",
        help="a SM12X_GEMM_RECORD file; repeatable",
    )
    add("--jobs", type=count, metavar="N", help="parallel compiles (default: from cores and free memory)")


def _through_linear(n: int, k: int, gpu: Gpu) -> Iterator[Work]:
    """What `linear` needs for a weight in blocks of 128 x 128. Only the commonest form is worth tuning unasked."""
    usual = SCHEMES["fp8"]
    for form in in_every_scale_type(usual):
        for bias in (False, True):
            for problem in linear_problems(gpu, n, k, form, bias=bias):
                yield Work("--gemm", problem, served=form == usual and not bias)


def _through_own_calls(model: Model, every_layout: bool, gpu: Gpu) -> list[Layer]:
    """What `linear` and `moe` need. An unquantised model with unknown layers still gets its other kernels."""
    if not model.quantisation.is_known:
        return []
    try:
        return Checkpoint(model, every_layout, gpu).layers()
    except config.NotUnderstoodError as error:
        if model.quantisation.formats:
            raise  # building the rest would report success for a model whose own kernels are missing
        warnings.warn(f"nothing is built for linear and moe: {error}", stacklevel=1)
        return []


class Inputs:
    """The files are read once, whatever the number of GPUs."""

    def __init__(self, args: argparse.Namespace) -> None:
        if not (args.model or args.gemm or args.manifest):
            raise ValueError("give --model PATH, --gemm NxK or --manifest FILE")
        parallel = Parallel(args.tp, args.dp, args.ep)
        if not args.model and parallel != Parallel():
            raise ValueError("--tp, --dp and --ep need --model")
        self.every_layout, self.shapes = args.all_layouts, args.gemm
        self.recorded = [Work(path.name, problem) for path in args.manifest for problem in manifest.read(path)]
        if (total := len({work.problem for work in self.recorded}) + len(set(self.shapes))) > manifest.MAX_PROBLEMS:
            raise ValueError(
                f"--gemm and --manifest name {total} problems, but the most supported is {manifest.MAX_PROBLEMS}. "
                "Give them to several runs."
            )
        self.name, self.model = args.model, Model(config.load(args.model), parallel) if args.model else None
        self.layers = self.model.layers() if self.model else []

    def _own_layers(self, model: Model, gpu: Gpu) -> list[Layer]:
        """Those that the plugins take whole. Which kernels they need depends on the card."""
        found = _through_own_calls(model, self.every_layout, gpu) + attention_layers(model.config, model.parallel)
        found += absorbed_layers(model.config, model.parallel, gpu)
        if found and not self.layers:
            model.warn_if_unchecked()
        if not (found or self.layers):
            print(
                f"{self.name} has nothing for sm12x_gemm: no known layers in FP8, FP4 or bf16, no sparse-attention "
                "indexer and no hyper-connections.",
                file=sys.stderr,
            )
        return found

    def _unmerged(self, card: Gpu, gpu: Gpu) -> Iterator[Work]:
        for layer in self.layers:
            yield from as_sent(layer.problem, layer.name, Serving(card, gpu, self.every_layout))
        if self.model:
            yield from (Work(layer.name, layer.problem) for layer in self._own_layers(self.model, gpu))
            yield from trial_work(self.model, gpu)
        for n, k in self.shapes:
            yield from as_sent(GemmProblem(1, n, k, aligned=n % 8 == 0), "--gemm", Serving(card, gpu, True))
            yield from _through_linear(n, k, gpu)
        yield from self.recorded

    def work(self, card: Gpu, gpu: Gpu) -> list[Work]:
        """Each distinct problem for `card`, when it runs the plans of `gpu`. Under emulation, those of both."""
        merged: dict[Problem, Work] = {}
        for item in (*self._unmerged(card, gpu), *(self._unmerged(gpu, gpu) if gpu != card else ())):
            problem = item.problem
            if need := problem.unmet_requirement():
                raise ValueError(f"{item.name}: there is no kernel for {problem.describe()}: {need}")
            if environment().batch_invariant:
                problem = problem.batch_invariant()
            first = merged.get(problem, item)
            merged[problem] = Work(first.name, problem, first.served or item.served)
        return list(merged.values())
