"""All that the report finds out about a card: the probes, the self-test, a calibration and a short benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..bench.attention import Attention, Topk
from ..bench.benchmark import Benchmark
from ..bench.gemm import EXPERT_SHAPES, Contiguous, Dense, Masked
from ..bench.libraries import DEEP_GEMM, why_no_deep_gemm
from ..bench.linear import Linear
from ..bench.logits import Paged, Ragged
from ..bench.measure import Measurement, measure
from ..bench.moe import LAYERS, Moe
from ..bench.roofline import Roofline, measure_roofline
from ..core import probe
from ..core.plan import Target
from ..core.runtime import runtime_for
from ..testing import selftest
from ..tuning import calibrator
from .isolation import Failure, Worker


@dataclass
class Findings:
    """What a checkup has found. Each step adds to it, so that a run that is cut short has something to show."""

    machine: dict[str, str] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)  # by the name of the step
    checks: list[selftest.Result] = field(default_factory=list)
    calibration: calibrator.Result | None = None
    peer: str = "not looked for"
    roofline: Roofline | None = None
    measurements: list[Measurement] = field(default_factory=list)
    is_complete: bool = False


def cases(device: torch.device) -> list[tuple[str, Benchmark]]:
    """The benchmarks that a report times, each with its family. None has more than 1 GB of weights."""
    (n, k), dense = EXPERT_SHAPES[0], {1: "decode", 16: "decode", 64: "between", 128: "batch", 4096: "prefill"}
    return [
        *((family, Dense(m, *shape, device=device)) for m, family in dense.items() for shape in EXPERT_SHAPES),
        ("masked-decode", Masked(32, 4, n, k, device=device)),
        ("contiguous", Contiguous(8, 2048, n, k, device=device)),
        ("paged", Paged((8192,) * 64, device=device)),
        ("ragged", Ragged(2048, 64, 8192, device=device)),
        *((f"linear-{name}", Linear(1, n, k, name, device=device)) for name in ("fp8", "nvfp4", "bf16")),
        *((f"moe-{name}", Moe(m, *LAYERS[0], name, device=device)) for name in ("fp8", "nvfp4") for m in (1, 64)),
        ("attention", Attention(1, 16, 2048, device=device)),
        ("topk", Topk(1, 131072, 2048, device=device)),
    ]


def _differing_instructions(device: torch.device) -> list[str]:
    runtime = runtime_for(device)
    return probe.differing_now(runtime.device, runtime.card.arch) if runtime.card.is_sm12x else []


def _largest_cluster(device: torch.device) -> int:
    return runtime_for(device).max_cluster


def _assume(device: torch.device, block_scaled: bool, max_cluster: int) -> None:
    """Gives a new process the probes' verdicts, since a probe that faults would otherwise do so in every step."""
    runtime = runtime_for(device)
    runtime.target = Target(runtime.card.arch, block_scaled and runtime.card.is_sm12x)
    runtime.max_cluster = max_cluster


def _peer() -> tuple[bool, str]:
    if reason := why_no_deep_gemm():
        return False, f"cuBLASLt with one scale a tensor, for dense cases only ({reason})"
    return True, f"DeepGEMM {getattr(DEEP_GEMM.module, '__version__', '')}".strip()


def _measure(family: str, case: Benchmark, with_deep_gemm: bool, roofline: Roofline) -> Measurement:
    torch.cuda.empty_cache()  # the allocator cannot give back the memory of old graphs during a capture
    return measure(family, case, with_deep_gemm, roofline)


@dataclass
class Checkup:
    worker: Worker
    announce: Callable[[str], None]  # gets the name of each step as it starts
    findings: Findings = field(default_factory=Findings)

    def step(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or None if it failed."""
        self.announce(name)
        result = self.worker.run(function, *arguments)
        if isinstance(result, Failure):
            self.findings.failures[name] = result
            return None
        return result

    def probe(self) -> None:
        device = self.worker.device
        differing = self.step("probe of the block-scaled MMAs", _differing_instructions, device)
        if differing:
            error = f"these differ from their stand-ins: {', '.join(differing)}"
            self.findings.failures["probe of the block-scaled MMAs"] = Failure(error, None, [])
        max_cluster = self.step("probe of clusters", _largest_cluster, device) or 1
        self.worker.setup.append(partial(_assume, device, differing == [], max_cluster))
        self.worker.stop()
        self.findings.machine = self.step("describing the machine", selftest.machine, device) or {}

    def self_test(self) -> None:
        for name in selftest.names():
            if result := self.step(f"self-test: {name}", selftest.check, name, self.worker.device):
                self.findings.checks.append(result)

    def calibrate(self, jobs: int | None) -> None:
        def step(name: str, *call: Any) -> Any:
            return self.step(f"calibration: {name}", *call)

        self.findings.calibration = calibrator.calibrate(self.worker.device, step, jobs)

    def benchmark(self, use_peer: bool) -> None:
        found, device = self.findings, self.worker.device
        peer = self.step("looking for DeepGEMM", _peer) if use_peer else None
        with_deep_gemm, found.peer = peer or (False, "cuBLASLt with one scale a tensor, for dense cases only")
        found.roofline = self.step("benchmark: the roofline", measure_roofline, device)
        for family, case in cases(device) if found.roofline else ():
            name, measured = f"benchmark: {family}, {case.label}", None
            # A peer that faults must not cost this library its times.
            if with_deep_gemm and case.runs_on_deep_gemm:
                measured = self.step(f"{name}, beside DeepGEMM", _measure, family, case, True, found.roofline)
            if measured := measured or self.step(name, _measure, family, case, False, found.roofline):
                found.measurements.append(measured)

    def run(self, jobs: int | None, use_peer: bool) -> None:
        try:
            self.probe()
            self.self_test()
            self.calibrate(jobs)
            self.benchmark(use_peer)
            self.findings.is_complete = True
        finally:
            self.worker.stop()
