"""Probe, check, calibrate and time this GPU, and write one Markdown file for a bug report."""

import argparse
import sys
from pathlib import Path

from ..checkup import markdown
from ..checkup.isolation import Worker
from ..checkup.steps import Checkup
from ..core import runtime, support
from ..prewarm import inputs
from ..tuning import calibrator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=inputs.file, default=Path("sm12x-gemm-report.md"), metavar="FILE", help="default: %(default)s")
    add("--no-peer", action="store_true", help="do not use DeepGEMM")
    add("--jobs", type=inputs.count, metavar="N", help="parallel compiles (default: from cores and free memory)")


def run(args: argparse.Namespace) -> int:
    calibrator.require_plain_settings("report", "no_compile")
    device = runtime.current_device()
    if not (supported := support.is_supported(device)):
        raise ValueError(f"no kernel can run here: {supported.reason}")
    args.output.open("a").close()  # a bad path should fail before the run, not after it

    worker = Worker(device)
    checkup = Checkup(worker, lambda name: print(name, file=sys.stderr, flush=True))
    try:
        checkup.run(args.jobs, not args.no_peer)
    finally:  # a run that is cut short keeps what it found
        args.output.write_text(markdown.text(checkup.findings, worker.warnings), encoding="utf-8")
        faults = markdown.faults(checkup.findings)
        for name, lines in faults.items():
            print("\n    ".join([f"FAILED: {name}", *lines]))
        print(f"The report is in {args.output}")
    return int(bool(faults))
