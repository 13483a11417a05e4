"""A comparison as Markdown and as JSON. Both can be made public: they have no path, host name or secret."""

import importlib.metadata
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from .... import __version__
from ....base.environment import environment
from ....checkup.markdown import MAX_ERROR_CHARACTERS, anonymous
from ....jit import driver
from . import CASES, PREFILL, REPEATS, Engine, Run
from .findings import Comparison

# For each part that was turned off, the gains of the cases that had been slower.
Trials = Mapping[str, Comparison]
LEAST_USUAL_SHARE = 0.75  # of a decode step, which a model's layers take if the GPU is the limit

_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
_HARMLESS = re.compile(
    r"(-tp|-pp|-dp|-q|--[\w-]*(dtype|backend|format|quantization|size|len|seqs|tokens|utilization|bytes)) \w[\w.]*"
)


def public_flags(flags: Sequence[str]) -> str:
    """Only sizes and the names of formats keep their values. Any other may be a key, a host or a path."""
    shown, flag = [], ""
    for word in flags:
        name, has_value, value = word.partition("=")
        if _FLAG.fullmatch(name):
            shown.append(flag := name)
        if has_value or not _FLAG.fullmatch(name):
            value = value if _FLAG.fullmatch(name) else word
            shown.append(value if _HARMLESS.fullmatch(f"{flag} {value}") else "...")
    return " ".join(shown)


def _public(text: str) -> str:
    no_address = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "HOST", anonymous(text))
    return textwrap.shorten(no_address, MAX_ERROR_CHARACTERS)


def _installed(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def versions() -> dict[str, str | None]:
    cuda = driver.driver_version()
    return {
        "sm12x_gemm": __version__,
        "vLLM": _installed("vllm"),
        "FlashInfer": _installed("flashinfer-python"),
        "torch": str(torch.__version__),
        "CUDA driver": f"{cuda[0]}.{cuda[1]}" if cuda else None,
    }


def _failure(run: Run) -> str | None:
    stage = f"failed while {run.doing}" if run.engine else "could not start"
    return run.failure and f"{stage}: {_public(run.failure)}"


def _heading(engine: Engine, reduction: str) -> str:
    emulated = environment().emulate
    facts = [engine.quantisation, reduction, engine.random_weights and "random weights"]
    facts.append(engine.drafts and f"{engine.drafts} drafts")
    card = f"{engine.ranks} x " * (engine.ranks > 1) + engine.gpu + (f", as {emulated.name}" if emulated else "")
    return f"**{', '.join([engine.architecture, *filter(None, facts)])}** on {card}"


def _rows(found: Comparison) -> Iterator[list[str]]:
    unit = "microseconds a layer" if found.times_layers else "tokens a second"
    sides = found.stock, found.ours
    yield ["", "Stock vLLM", "With sm12x_gemm", "Gain", "Spread, stock", "Spread, sm12x_gemm"]
    yield ["---", *["---:"] * 5]
    for case in CASES:
        timings, gain = [run.timings.get(case) for run in sides], found.gain(case)
        yield [
            f"{case.capitalize()}, {unit}",
            *(f"{each.median:.{int(each.median < 1000)}f}" if each else "-" for each in timings),
            "-" if gain is None else f"{gain:.2f}",
            *(f"{each.spread:.1%}" if each else "-" for each in timings),
        ]
    yield ["Start-up, seconds", *(f"{run.engine.start_seconds:.0f}" if run.engine else "-" for run in sides), *[""] * 3]


def _outside_the_layers(found: Comparison) -> Iterator[str]:
    """Faster kernels show little where most of a step is other work, so the reader is told where that is."""
    for case, ours in found.ours.timings.items():
        if ours.layers_us and ours.step_us and ours.layers_us < LEAST_USUAL_SHARE * ours.step_us:
            stock = found.stock.timings.get(case)
            theirs = f", and {stock.layers_us / 1e3:.2f} ms in stock vLLM" if stock and stock.layers_us else ""
            yield (
                f"At {case}, the model's layers take {ours.layers_us / 1e3:.2f} ms of a step's "
                f"{ours.step_us / 1e3:.2f} ms{theirs}. The rest is vLLM's host code, the head, sampling and any drafts."
            )


def _notes(found: Comparison, engine: Engine | None) -> Iterator[str]:
    for name, run in (("Stock vLLM", found.stock), ("With sm12x_gemm, vLLM", found.ours)):
        if failure := _failure(run):
            yield f"**{name} {failure}**"
        yield from (f"{name} was not timed at {case}, as {reason}." for case, reason in run.skipped.items())
    if engine:
        yield (
            f"Each request of a batch has a prompt of {engine.prompt_tokens} tokens, and the {PREFILL} has "
            f"{engine.prefill_tokens}. A figure is the median of {REPEATS} repeats, and the spread is their range."
        )
    if found.times_layers:
        yield "A layer's time is the GPU's alone, without the head, sampling or any exchange between ranks."
    yield from _outside_the_layers(found)
    for name, each in found.agreement.items():
        yield (
            f"In {name}, the log-probabilities of {each.tokens} tokens differ by {each.mean:.4f} on average, and by "
            f"{each.largest:.3f} at most."
        )
    if found.has_other_weights:
        yield "Log-probabilities are not compared: the two sides pad their layers differently, so their weights differ."
    elif found.agreement and engine and engine.random_weights:
        yield "With random weights that shows a gross error, but says nothing of a trained model's accuracy."
    if found.ours.engine:
        yield _public(found.ours.engine.plugin)


def as_markdown(found: Comparison, flags: Sequence[str], reduction: str) -> str:
    engine = found.ours.engine or found.stock.engine
    software = ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions().items())
    lines = [_heading(engine, reduction), ""] if engine else []
    lines += [f"{software}." + (f" Flags: `{public_flags(flags)}`" if flags else ""), ""]
    lines += [f"| {' | '.join(row)} |" for row in _rows(found)]
    lines += ["", *(f"- {note}" for note in _notes(found, engine))]
    if found.slower:
        lines.append(f"- **sm12x_gemm is slower than stock vLLM at {' and '.join(found.slower)}.**")
    return "\n".join(lines)


def cure(case: str, trials: Trials) -> str | None:
    """The first part without which the plugin is no longer slower in this case."""
    cured = (part for part, trial in trials.items() if trial.gain(case) and not trial.is_slower(case))
    return next(cured, None)


def setting_without(part: str) -> str:
    return ",".join([*environment().disable, part])


def advice(found: Comparison, trials: Trials) -> Iterator[str]:
    for case in found.slower:
        if part := cure(case, trials):
            gain = trials[part].gain(case)
            yield f"- For {case}, set `SM12X_GEMM_DISABLE={setting_without(part)}`: the gain is then {gain:.2f}."
        elif untried := [part for part in found.parts if part not in trials]:
            yield f"- For {case}, try `SM12X_GEMM_DISABLE=PART` with each of {', '.join(untried)}."
        else:
            yield f"- For {case}, turning off no single part is enough. `SM12X_GEMM_TAKEOVER=0` turns them all off."


def _side(run: Run) -> dict[str, Any]:
    cases = {case: asdict(each) | {"median": each.median, "spread": each.spread} for case, each in run.timings.items()}
    seconds = run.engine and run.engine.start_seconds
    return {"failure": _failure(run), "start_seconds": seconds, "cases": cases, "skipped": run.skipped}


def as_json(found: Comparison, flags: Sequence[str], trials: Trials) -> dict[str, Any]:
    engine, emulated = found.ours.engine or found.stock.engine, environment().emulate
    facts = "gpu", "ranks", "architecture", "quantisation", "layers", "drafts", "prompt_tokens", "prefill_tokens"
    return {
        **{name: getattr(engine, name, None) for name in facts},
        "emulated": emulated and emulated.name,
        "random_weights": bool(engine and engine.random_weights),
        "versions": versions(),
        "flags": public_flags(flags),
        "unit": "microseconds a layer" if found.times_layers else "tokens a second",
        "stock": _side(found.stock),
        "sm12x_gemm": _side(found.ours),
        "line": found.ours.engine and _public(found.ours.engine.plugin),
        "gain": {case: found.gain(case) for case in CASES},
        # JSON has no NaN.
        "agreement": {
            name: asdict(each) if math.isfinite(each.mean) else None for name, each in found.agreement.items()
        },
        "slower": {case: cure(case, trials) for case in found.slower},
    }
