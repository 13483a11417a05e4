"""The options that prewarm and tune share, and the work that they describe."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ..base.environment import environment, parse_pair
from ..base.gpus import Gpu
from ..core import manifest
from ..core.problem import Problem
from ..ops.gemm.problem import GemmProblem
from ..weights.schemes import SCHEMES
from . import config, trials
from .attention import absorbed_layers, attention_layers
from .calls import in_every_scale_type, linear_problems
from .checkpoint import Checkpoint
from .layers import Layer, Model, Parallel
from .layouts import Serving, Work, as_sent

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
    add("serve_flags", nargs="*", metavar="-- FLAG", help="other flags of `vllm serve`, if vLLM is installed")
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
    """The files are read once, whatever the number of GPUs.

    `ask_engine` gives the problems that vLLM's plugin has for the model on a card, or None if it cannot tell. Where it
    can, a model that is not understood here is no error.
    """

    def __init__(
        self, args: argparse.Namespace, ask_engine: Callable[[Gpu], list[Problem] | None] = lambda gpu: None
    ) -> None:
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
        self.name, self.config = args.model, config.load(args.model) if args.model else None
        self.parallel, self.ask_engine = parallel, ask_engine

    def _inferred(self, model: Model, card: Gpu, gpu: Gpu) -> Iterator[Work]:
        """What the configuration's fields tell: DeepGEMM's calls, and then the layers that the plugins take whole."""
        layers = model.layers()
        own = _through_own_calls(model, self.every_layout, gpu) + attention_layers(model.config, model.parallel)
        own += absorbed_layers(model.config, model.parallel, gpu)
        if own and not layers:
            model.warn_if_unchecked()
        for layer in layers:
            yield from as_sent(layer.problem, layer.name, Serving(card, gpu, self.every_layout))
        yield from (Work(layer.name, layer.problem, served=layer.name != trials.NAME) for layer in own)

    def _of_model(self, fields: config.Config, card: Gpu, gpu: Gpu) -> list[Work]:
        if (asked := self.ask_engine(gpu)) is None:
            found = list(self._inferred(Model(fields, self.parallel), card, gpu))
        else:
            found = []
            # The fields still tell of the calls that do not go through a part, and of `nn`'s.
            with warnings.catch_warnings(), suppress(ValueError):
                warnings.simplefilter("ignore")
                found = list(self._inferred(Model(fields, self.parallel), card, gpu))
            found = [work for work in found if not work.problem.unmet_requirement()]
            found += [Work("vLLM's layers", problem) for problem in asked]
        if not found:
            print(
                f"{self.name} has nothing for sm12x_gemm: no known layers in a format that it takes, no "
                "sparse-attention indexer and no hyper-connections.",
                file=sys.stderr,
            )
        return found

    def _unmerged(self, card: Gpu, gpu: Gpu) -> Iterator[Work]:
        if self.config:
            yield from self._of_model(self.config, card, gpu)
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
            merged[problem] = Work(first.name if first.served else item.name, problem, first.served or item.served)
        return list(merged.values())
