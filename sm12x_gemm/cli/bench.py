"""Check and time the kernels on this GPU, beside DeepGEMM if it is installed."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..base.environment import environment, parse_pair
from ..bench import families, gemm, tables, workers
from ..bench.benchmark import Benchmark
from ..bench.libraries import DEEP_GEMM, OURS, why_no_deep_gemm
from ..bench.measure import Measurement, entrants, measure
from ..bench.roofline import measure_roofline
from ..core import build, runtime

FORMAT_VERSION = 1
DEFAULT_FAMILIES = (*families.FAMILIES, "first-call")
OTHER_FAMILIES = ("sweep", "layer-sweep", "samples")
MAX_SIDE = 1 << 18
HOST_TIMES = {
    "host_us": "Host time a call, median",
    "host_new_address_us": "Host time of a GEMM whose output lies at a new address, median",
}


def _shape(text: str) -> tuple[int, int]:
    shape = parse_pair(text)
    if shape is None or any(side % 16 or not 16 <= side <= MAX_SIDE for side in shape):
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK, each a multiple of 16 up to {MAX_SIDE}, as in 576x7168")
    return shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    parser.add_argument(
        "--family",
        action="extend",
        nargs="+",
        type=lambda text: text.strip().lower().replace("_", "-"),
        choices=(*DEFAULT_FAMILIES, *OTHER_FAMILIES),
        metavar="NAME",
        help=f"run only these, of {', '.join((*DEFAULT_FAMILIES, *OTHER_FAMILIES))} (default: all but the last three)",
    )
    parser.add_argument(
        "--sweep-shape",
        action="append",
        type=_shape,
        metavar="NxK",
        help="weights for the sweep of M; may be repeated (default: {}x{})".format(*gemm.SWEEP_SHAPE),
    )
    parser.add_argument("--every-m", action="store_true", help="sweep every M up to 512, not only those at tile edges")
    parser.add_argument("--no-peer", action="store_true", help="do not use DeepGEMM")
    parser.add_argument(
        "--jobs",
        type=int,
        choices=range(257),
        metavar="N",
        help="processes that compile ahead of the timing; 0 for none (default: one a core, up to 16)",
    )


def _cases(args: argparse.Namespace, names: list[str]) -> list[tuple[str, Benchmark]]:
    cases = [(name, case) for name in names if name in families.FAMILIES for case in families.FAMILIES[name]()]
    if "samples" in names:
        cases += [("samples", case) for case in families.samples()]
    if "layer-sweep" in names:
        cases += [("layer-sweep", case) for case in families.layer_sweep()]
    if "sweep" in names:
        ms = gemm.EVERY_M if args.every_m else gemm.SWEEP_MS
        shapes = list(dict.fromkeys(args.sweep_shape or [gemm.SWEEP_SHAPE]))
        cases += [("sweep", case) for case in gemm.sweep(ms, shapes)]
    return cases


def _say(text: str) -> None:
    print(text, flush=True)


def _first_calls(with_deep_gemm: bool) -> list[dict[str, Any]]:
    cases = families.first_calls()
    results = workers.first_calls(cases, [OURS, DEEP_GEMM] if with_deep_gemm else [OURS])
    return [
        {"case": f"{type(case).__name__.lower()} {case.label}", "seconds": seconds}
        for case, seconds in zip(cases, results, strict=True)
    ]


def _conclude(measurements: list[Measurement], results: dict[str, Any]) -> int:
    """Prints the summary, adds it to `results`, and returns how many of our calls failed."""
    summaries = tables.summarise(measurements)
    sides = [side for measured in measurements for side in (measured.ours, measured.peer) if side]
    first_calls = [pair for entry in results["first_calls"] for pair in entry["seconds"].items()]
    results["families"] = [asdict(summary) for summary in summaries]
    libraries = [side for side in sides if side.name == OURS.name or not side.is_ours]
    for figure in HOST_TIMES:
        results[figure] = tables.medians((side.name, getattr(side, figure)) for side in libraries)
    results["first_call_s"] = tables.medians(first_calls)
    results["cliffs"] = tables.cliffs(measurements)

    if summaries:
        _say("\n".join(["", tables.FAMILY_HEADER, *map(tables.summary_text, summaries), ""]))
    for figure, title in HOST_TIMES.items():
        if results[figure]:
            _say(tables.medians_text(title, results[figure], "us"))
    if results["first_call_s"]:
        _say(tables.medians_text("First call on an empty cache, median", results["first_call_s"], "s"))
    errors = [(name, error) for name, error in first_calls if isinstance(error, str)]
    for name, error in errors:
        _say(tables.error_line(f"A first call of {name}", error))
    if any(measured.family.endswith("sweep") for measured in measurements):
        _say("\n    ".join([f"Cliffs in M: {len(results['cliffs'])}", *results["cliffs"]]))
    return sum(side.is_ours and bool(side.error) for side in sides) + sum(name == OURS.name for name, _ in errors)


def run(args: argparse.Namespace) -> int:
    names = list(dict.fromkeys(args.family or DEFAULT_FAMILIES))
    if (args.sweep_shape or args.every_m) and "sweep" not in names:
        raise ValueError("--sweep-shape and --every-m need --family sweep.")
    if environment().pdl is not None:
        raise ValueError("SM12X_GEMM_PDL is set, but the benchmark times PDL both off and on. Unset it.")
    device = runtime.current_device()
    gpu_runtime = runtime.runtime_for(device)
    if args.json:
        args.json.open("a").close()  # a bad path should fail before the run, not after it

    no_peer = "--no-peer was given" if args.no_peer else why_no_deep_gemm()
    peer = None if no_peer else f"DeepGEMM {getattr(DEEP_GEMM.module, '__version__', '')}".strip()
    emulated = gpu_runtime.gpu.name if environment().emulate else None
    notice = f"EMULATED: {emulated}'s plans on {gpu_runtime.device.name}. These are not {emulated}'s speeds."
    _say(notice if emulated else gpu_runtime.device.name)
    _say(f"Plans: {'calibrated' if gpu_runtime.gpu.is_calibrated else 'not calibrated'}")
    _say(f"Peer: {peer or f'cuBLASLt with one scale a tensor, for dense cases only ({no_peer})'}")

    cases = _cases(args, names)
    measurements: list[Measurement] = []
    results: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "device": gpu_runtime.device.name,
        "emulated": emulated,
        "calibrated": gpu_runtime.gpu.is_calibrated,
        "torch": torch.__version__,
        "peer": peer,
        "first_calls": _first_calls(bool(peer)) if "first-call" in names else [],
    }
    if cases and args.jobs != 0:
        _say(f"Compiling for {len(cases)} cases.")
        workers.prebuild([entrants(case, bool(peer)) for _, case in cases], args.jobs or build.default_jobs())
    roofline = measure_roofline(device)
    results["roofline"] = asdict(roofline)
    _say(f"Roofline: {roofline.read_gb_s:.0f} GB/s (measured read) and {roofline.tflops:.0f} TFLOPS")

    try:
        _say(f"\n{tables.HEADER}")
        for family, case in cases:
            if measurements and measurements[-1].family != family:
                torch.cuda.empty_cache()  # the allocator cannot give back the memory of old graphs during a capture
            measurements.append(measure(family, case, bool(peer), roofline))
            _say(tables.case_text(measurements[-1]))
        failures = _conclude(measurements, results)
    finally:  # a run that is cut short keeps its measurements
        if args.json:
            args.json.write_text(
                json.dumps(results | {"rows": [asdict(measured) for measured in measurements]}, indent=1) + "\n"
            )
    if emulated:
        _say(notice)
    if failures:
        print(f"sm12x-gemm: error: {failures} of this library's calls failed or gave a wrong result.", file=sys.stderr)
    return 1 if failures else 0
