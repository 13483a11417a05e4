"""The inputs of prewarm and tune, with what the installed vLLM tells of a model."""

import argparse
import warnings
from functools import cache, partial

from ..base.gpus import Gpu
from ..clients.vllm import dry_run
from ..core.problem import Problem
from ..prewarm.inputs import Inputs
from . import _serving

INFERRED = "so the model's layers are inferred from its configuration, and the vLLM plugin's fusions are left out"


def _from_vllm(args: argparse.Namespace, gpu: Gpu) -> list[Problem] | None:
    flags = ["-tp", str(args.tp), "-dp", str(args.dp), *["--enable-expert-parallel"] * args.ep, *args.serve_flags]
    try:
        with _serving.model_for_vllm(args.model) as model:
            answer = dry_run.ask(dry_run.Question(model, flags, gpu, for_prewarming=True))
    except ValueError as error:
        if args.serve_flags:
            raise
        warnings.warn(f"vLLM could not be asked, {INFERRED}: {error}", stacklevel=1)
        return None
    return answer.problems if answer.taken_bytes else None


def inputs_of(args: argparse.Namespace) -> Inputs:
    if args.serve_flags and not (args.model and args.serve_flags[0].startswith("-")):
        raise ValueError(
            f"{args.serve_flags[0]} is not expected here. Flags of `vllm serve` follow --model PATH and --"
        )
    if args.serve_flags:
        _serving.require_vllm("with its flags, this command")
    return Inputs(args, cache(partial(_from_vllm, args))) if _serving.has_vllm() else Inputs(args)
