"""A checkup's findings as Markdown that can be made public."""

import re
import socket
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields

from ..base.environment import PREFIX, environment
from ..bench import tables
from ..core.plan import Plan
from ..tuning import calibrator, trials
from .steps import Findings

FORMAT_VERSION = 1
MAX_ERROR_CHARACTERS = 600

_IN_A_WORD = r"[^\s'\"`,;:=()]"
# A path starts with a slash, or is a word that has two, which GB/s is not.
_PATH_START = rf"(?<!{_IN_A_WORD})({_IN_A_WORD}*/{_IN_A_WORD}*|[~.]*)/(?=\S)"


def anonymous(text: str) -> str:
    """`text` less paths and this machine's name.

    A file's name may hold spaces and punctuation. So a path is taken to run to its closing quote if it has one, and
    otherwise to the colon that ends its clause or to the end of its line.
    """
    text = re.sub(rf"({PREFIX}(CACHE_DIR|TUNING|CALIBRATION|RECORD))=.*?(?= {PREFIX}|$)", r"\1=PATH", text, flags=re.S)
    text = re.sub(r"""(?<!\w)(['"`])[~.]*/.*?\1(?!\w)""", r"\1PATH\1", text)
    text = re.sub(rf"{_PATH_START}((?!: ).)*", "PATH", text)
    host = socket.gethostname()
    for name in filter(None, (host, host.partition(".")[0])):
        text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", "HOST", text, flags=re.IGNORECASE)
    return text


def _brief(error: str) -> str:
    return textwrap.shorten(anonymous(error), MAX_ERROR_CHARACTERS)


def _block(lines: Iterable[str]) -> str:
    return "\n".join(["```text", *(line.replace("```", "'''") for line in lines), "```"])


def _folded(title: str, lines: Iterable[str]) -> str:
    return f"<details><summary>{title}</summary>\n\n{_block(lines)}\n\n</details>"


def faults(found: Findings) -> dict[str, list[str]]:
    """By step, what went wrong and in which kernels."""
    listed = {}
    for name, failure in found.failures.items():
        if failure.running:
            kernels = [f"The kernel that was running: {failure.running}"]
        else:
            kernels = [f"Ended without a fault when launched alone: {plan}" for plan in failure.launched]
        listed[name] = [_brief(failure.error), *kernels]
    for check in found.checks:
        if check.failure:
            listed[f"self-test: {check.name}"] = [_brief(check.failure), *check.plans]
    if found.calibration and found.calibration.wrong:
        wrong = found.calibration.wrong.items()
        listed["calibration: wrong results"] = [line for plan, error in wrong for line in (_brief(error), repr(plan))]
    for measured in found.measurements:
        if errors := [
            f"{o.name}: {_brief(o.error)}" for o in (measured.ours, measured.peer) if o and o.error and o.is_ours
        ]:
            listed.setdefault(f"benchmark: {measured.family}, {measured.case}", []).extend(errors)
    return listed


def _machine(found: Findings) -> Iterator[str]:
    for name, value in found.machine.items():
        # A host is often named after its card, whose name must stay.
        yield f"{name + ':':20}{value if name in ('GPU', 'Plans for') else anonymous(value)}"


def _self_test(found: Findings) -> Iterator[str]:
    passed = [check for check in found.checks if not check.failure]
    yield f"Checks passed: {len(passed)}."
    lines = (f"{check.name:40}{', '.join(check.kernels):48}{check.error_share:7.1%}" for check in passed)
    yield _folded("Each check, its kernels, and the share of the allowed error that it used", lines)


def _settings(plan: Plan) -> str:
    """A plan's numbers and switches, which tell it apart within its problem. A repr would make the report too long."""
    values = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return " ".join([plan.kernel, *(f"{name}={int(v)}" for name, v in values.items() if v and isinstance(v, int))])


def _calibration(result: calibrator.Result) -> Iterator[str]:
    yield "It was not stored. `sm12x-gemm calibrate` stores one."
    yield _block(result.lines())
    lines = (f"{trials.label(t.problem)}: {t.microseconds:.2f} {_settings(t.plan)}" for t in result.timings)
    yield _folded("The timings that were fitted, in microseconds", lines)


def _benchmark(found: Findings) -> Iterator[str]:
    lines = [f"Peer: {_brief(found.peer)}"]
    if found.roofline:
        lines.append(f"Roofline: {found.roofline.read_gb_s:.0f} GB/s (measured) and {found.roofline.tflops:.0f} TFLOPS")
    lines += ["", tables.HEADER, *map(tables.figures_text, found.measurements)]
    lines += ["", tables.FAMILY_HEADER, *map(tables.summary_text, tables.summarise(found.measurements))]
    for measured in found.measurements:
        if measured.peer and measured.peer.error and not measured.peer.is_ours:
            lines.append(f"{measured.peer.name} failed at {measured.case}: {_brief(measured.peer.error)}")
    yield _block(lines)


def _parts(found: Findings, warnings: Sequence[str]) -> Iterator[str]:
    listed = faults(found)
    yield f"<!-- sm12x-gemm report, format {FORMAT_VERSION} -->\n# sm12x-gemm report"
    verdict = f"**Steps that failed: {len(listed)}.**" if listed else "No step failed."
    yield verdict if found.is_complete else f"{verdict} **The run was cut short.**"
    if emulated := environment().emulate:
        yield f"**EMULATED:** these are {emulated.name}'s plans, but not its speeds."
    yield _block(_machine(found))
    if listed:
        yield "## Failures"
        yield from (f"### {name}\n\n{_block(lines)}" for name, lines in listed.items())
    if warnings:
        yield from ("## Warnings", _block(dict.fromkeys(map(_brief, warnings))))
    if found.checks:
        yield from ("## Self-test", *_self_test(found))
    if found.calibration:
        yield from ("## Calibration", *_calibration(found.calibration))
    if found.measurements:
        yield from ("## Benchmark", *_benchmark(found))


def text(found: Findings, warnings: Sequence[str]) -> str:
    return "\n\n".join(_parts(found, warnings)) + "\n"
