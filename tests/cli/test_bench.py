"""The benchmark and the demo. Without a GPU, a counter stands in for the clock."""

import json
import os
import sys
import types
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from calls import SMALL as SMALL_SIZES

import sm12x_gemm
from sm12x_gemm import bench, cli, reference, testing
from sm12x_gemm.bench import benchmark, families, roofline, tables, timing, workers
from sm12x_gemm.bench.benchmark import Entrant
from sm12x_gemm.bench.measure import Measurement, Outcome
from sm12x_gemm.cli import demo
from sm12x_gemm.core import build

SMALL = {
    "dense": lambda: bench.Dense(300, 192, 256),
    "packed": lambda: bench.Dense(3, 128, 640, packed=True),
    "masked": lambda: bench.Masked(3, 10, 128, 256, room=8),
    "contiguous": lambda: bench.Contiguous(2, 130, 128, 128),
    "psum": lambda: bench.Routed(3, 2, 8, 128, 256, psum=True),
    "index": lambda: bench.Routed(3, 2, 8, 128, 256),
    "fp4": lambda: bench.Routed(3, 2, 8, 128, 256, fp4=True),
    "einsum": lambda: bench.Einsum(3, 2, 128, 256),
    "prenorm": lambda: bench.Prenorm(3, 24, 512),
    "paged": lambda: bench.Paged((70, 300), next_n=2, heads=32),
    "ragged": lambda: bench.Ragged(70, 32, 200),
}


@pytest.fixture
def peer(monkeypatch):
    """A `deep_gemm` made of the reference maths."""
    module = types.ModuleType("deep_gemm")
    vars(module).update({name: getattr(reference, name, None) or getattr(sm12x_gemm, name) for name in dir(sm12x_gemm)})
    module.fp8_gemm_nt = lambda *args: reference.fp8_gemm_nt(*args)
    module.__version__ = "0.0"
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    return module


@pytest.fixture
def run_bench(simulated, monkeypatch, tmp_path):
    """Runs the command on two small cases. The n-th graph of a case takes n microseconds a call."""
    monkeypatch.setattr(bench.Benchmark, "graph_length", 1)
    monkeypatch.setattr(benchmark, "FOOTPRINT_BYTES", 1)
    monkeypatch.setattr(timing, "HOST_CALLS", 1)
    monkeypatch.setattr(timing, "capture", lambda launches: launches[0])
    monkeypatch.setattr(timing, "race", lambda replays, rounds=0: [1.0 + n for n in range(len(replays))])
    monkeypatch.setattr(roofline, "measure_read_gb_s", lambda device: 100.0)
    monkeypatch.setitem(families.FAMILIES, "decode", lambda: [bench.Dense(m, 128, 256) for m in (1, 2)])

    def run(*arguments):
        path = tmp_path / "results.json"
        status = cli.main(["bench", "--jobs", "0", "--json", str(path), "--family", "Decode", *arguments])
        return status, json.loads(path.read_text())

    return run


@pytest.mark.parametrize("name", SMALL)
def test_check_passes_a_right_result_and_no_other(name, simulated, peer):
    entry = SMALL[name]()
    entry.check(bench.DEEP_GEMM)
    case = entry.case(bench.DEEP_GEMM)

    for factor in (-1, torch.nan):

        def spoiled(library, factor=factor):
            type(case).run(case, library)
            case.outputs()[0].mul_(factor)

        case.run = spoiled
        with pytest.raises(testing.Mismatch):
            entry.check(bench.DEEP_GEMM)


def test_check_sees_an_unwritten_row_that_is_not_sampled(simulated, peer):
    for name, row in (("dense", 298), ("ragged", 5)):
        entry = SMALL[name]()
        entry.check(bench.DEEP_GEMM)
        case = entry.case(bench.DEEP_GEMM)
        case.outputs()[0][row] = torch.nan
        with pytest.raises(testing.Mismatch, match="not written"):
            case.check_quickly()


# Cases with more rows than a quick check could sample, for each call whose plans are tuned.
MANY_ROWS = {
    "dense": lambda device: testing.dense(2049, 16, 128, device),
    "contiguous": lambda device: testing.contiguous([257, 0, 1537, 258], 16, 128, device),
    "linear": lambda device: testing.linear(2049, 16, 128, device),
    "moe": lambda device: testing.moe(2049, 4, 2, 32, 32, device),
}


@pytest.mark.parametrize("name", MANY_ROWS)
def test_check_sees_a_fault_in_any_one_tile_and_at_any_one_position_of_the_tiles(simulated, name):
    case = MANY_ROWS[name](simulated)
    case.run(reference)
    case.check_quickly()
    (output,), rows = case.outputs(), torch.arange(len(case.outputs()[0]))
    tiles = [rows // 8 == tile for tile in range(0, len(rows) // 8 + 1, 16)]
    positions = [rows % 256 == position for position in range(0, 256, 15)]
    for wrong in [wrong for wrong in (*tiles, *positions) if output[wrong].isfinite().any()]:
        output[wrong] *= -1
        with pytest.raises(testing.Mismatch):
            case.check_quickly()
        output[wrong] *= -1


def test_check_sees_a_call_that_writes_nothing(simulated, peer):
    entry = SMALL["dense"]()
    entry.check(bench.DEEP_GEMM)
    peer.fp8_gemm_nt = lambda *args: None
    with pytest.raises(testing.Mismatch):
        entry.check(bench.DEEP_GEMM)


def test_copies_outgrow_l2_and_a_graph_takes_each_equally(simulated, monkeypatch):
    monkeypatch.setattr(benchmark, "FOOTPRINT_BYTES", 1 << 20)
    case = bench.Dense(1, 256, 640)
    assert len({copy.b[0].untyped_storage().data_ptr() for copy in case.copies}) == 7
    assert case.graph_length == 98


def test_moe_decode_has_vllms_buffer_and_counts_live_experts_only(simulated, peer):
    peer.get_theoretical_mk_alignment_for_contiguous_layout = lambda expected_m: 64
    case = bench.Routed(16, 8, 256, 4096, 7168)
    assert (case.buffer_rows(bench.DEEP_GEMM), case.alignment(bench.DEEP_GEMM)) == (128 * 64, 64)
    assert replace(case, tokens=1).moved_bytes == pytest.approx(8 * 4096 * 7168, rel=1e-3)


def test_each_library_gets_the_experts_at_its_own_alignment(simulated, peer):
    peer.get_theoretical_mk_alignment_for_contiguous_layout = lambda expected_m: 64
    entry = SMALL["psum"]()
    entry.check(bench.DEEP_GEMM)
    ours, theirs = entry.case(bench.OURS), entry.case(bench.DEEP_GEMM)
    assert (len(ours.d), len(theirs.d)) == (192, 384)
    assert ours.b[0] is theirs.b[0]


def test_every_sample_is_timed(run_bench, monkeypatch):
    assert [each.name for each in families.samples()] == list(testing.samples(testing.Sizes()))
    monkeypatch.setattr(families, "samples", lambda: [benchmark.Sample("quantiser", SMALL_SIZES)])
    status, results = run_bench("samples", "--no-peer")
    row = results["rows"][-1]
    assert (status, row["case"], row["peer"], row["moved_bytes"]) == (0, "quantiser", None, 150 * (672 * 3 + 6 * 4))


def test_race_takes_turns_and_gives_medians(monkeypatch):
    clock, order = [0.0], []

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.at = clock[0]

        def elapsed_time(self, end):
            return end.at - self.at

    def replay(name, milliseconds):
        order.append(name)
        clock[0] += 50 if len(order) == 3 else milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    assert timing.race([lambda: replay("a", 1), lambda: replay("b", 2)], rounds=3) == [1000, 2000]
    assert "".join(order) == "ab" + "abbaab"


@dataclass(frozen=True)
class Noting(bench.Benchmark):
    """Notes where it ran and with which cache. It fails for the peer."""

    folder: Path

    def case(self, library):
        if library == bench.DEEP_GEMM:
            raise RuntimeError("refused")

    def launch(self, library):
        self.case(library)
        (self.folder / str(os.getpid())).write_text(str(build.cache_dir()))


def test_workers_outlive_a_failure_and_first_calls_have_empty_caches(tmp_path):
    case, both = Noting(tmp_path, device=torch.device("cpu")), [bench.DEEP_GEMM, bench.OURS]
    workers.prebuild([[Entrant(library.name, case, library) for library in both]], jobs=2)
    results = workers.first_calls([case, case], both)
    assert [(result["DeepGEMM"], result["sm12x_gemm"] > 0) for result in results] == [
        ("RuntimeError: refused", True)
    ] * 2
    assert len({note.read_text() for note in tmp_path.iterdir()}) == 3


def test_cliffs():
    times = {1: 10, 2: 10, 3: 14, 4: 12, 8: 20}
    rows = [
        Measurement("sweep", "", {"m": m, "n": 8, "k": 16}, 1, 1, 1, Outcome("", True, us), None)
        for m, us in times.items()
    ]
    assert tables.cliffs(rows) == [
        "8x16: M = 3 takes 1.40 times as long as M = 2 before it",
        "8x16: M = 3 takes 1.17 times as long as the larger M = 4",
    ]


def test_bench_compares_the_better_time_of_each(run_bench, peer):
    status, results = run_bench()
    assert (status, results["peer"], results["emulated"]) == (0, "DeepGEMM 0.0", None)
    (family,) = results["families"]
    assert [family[key] for key in ("speedup", "speedup_pdl_on", "compared")] == pytest.approx([3, 2, 2])
    assert results["rows"][0]["roofline_share"] == pytest.approx(results["rows"][0]["gb_s"] / 100)
    assert set(results["host_us"]) == set(results["host_new_address_us"]) == {"sm12x_gemm", "DeepGEMM"}
    assert not sm12x_gemm.get_pdl()


def test_host_time_is_taken_on_one_output_and_then_on_a_new_one_each_call(simulated, peer):
    addresses = []
    peer.fp8_gemm_nt = lambda a, b, d: addresses.append(d.data_ptr())
    assert all(bench.Dense(1, 128, 256).host_times(bench.DEEP_GEMM))
    repeated, moved = set(addresses[: timing.HOST_CALLS]), set(addresses[timing.HOST_CALLS :])
    assert (len(repeated), len(moved - repeated)) == (1, timing.HOST_CALLS)


def test_a_failing_peer_is_reported_and_the_run_goes_on(run_bench, peer, capsys):
    peer.fp8_gemm_nt = lambda a, b, d: reference.fp8_gemm_nt(a, b, d) if len(d) == 2 else int("refused")
    status, results = run_bench()
    assert (status, [row["speedup"] for row in results["rows"]]) == (0, [None, 3])
    assert "DeepGEMM failed: ValueError" in capsys.readouterr().out


def test_a_wrong_result_of_ours_fails_the_run(run_bench, monkeypatch):
    monkeypatch.setattr(sm12x_gemm, "fp8_gemm_nt", lambda a, b, d: d.zero_())
    status, results = run_bench("--no-peer")
    assert status == 1
    assert results["rows"][0]["ours"]["error"].startswith("wrong result")


def test_our_drop_in_is_no_peer_and_emulation_is_labelled(run_bench, peer, setenv, capsys):
    peer.fp8_gemm_nt = sm12x_gemm.fp8_gemm_nt
    setenv(EMULATE="rtx-pro-6000")
    status, results = run_bench()
    assert (status, results["peer"], results["emulated"]) == (0, None, "rtx-pro-6000")
    baseline = results["rows"][0]["peer"]
    assert [baseline[key] for key in ("name", "pdl_off_us", "pdl_on_us", "error")] == ["cuBLASLt", 3, None, None]
    assert "EMULATED" in capsys.readouterr().out


def test_bench_refuses_what_it_would_not_honour(setenv, capsys):
    assert cli.main(["bench", "--every-m"]) == 1
    assert "--family sweep" in capsys.readouterr().err
    setenv(PDL=1)
    assert cli.main(["bench"]) == 1
    assert "SM12X_GEMM_PDL" in capsys.readouterr().err


def test_the_bandwidth_kernel_compiles():
    assert build.cubin(roofline.reader_source("sm_120a")).startswith(b"\x7fELF")


def test_demo_without_a_gpu_compiles_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(demo, "SM12X_NAMES", ("gb10",))
    assert cli.main(["demo"]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("sm_121a", "nothing was run"))


def test_demo_checks_its_results(run_bench, simulated, monkeypatch, capsys):
    monkeypatch.setattr(demo, "cases", lambda: [("fp8_gemm_nt", bench.Dense(1, 128, 256))])
    assert demo._run_on(simulated) == 0
    monkeypatch.setattr(sm12x_gemm, "fp8_gemm_nt", lambda a, b, d: d.zero_())
    assert demo._run_on(simulated) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.gpu
def test_no_time_is_far_under_the_roofline(device):
    case = bench.Dense(1, 7168, 2048)
    case.check(pdl=True)
    assert case.time() > 0.8 * roofline.measure_roofline(device).microseconds(case.flops, case.moved_bytes)


@pytest.mark.parametrize("installed", [None, sm12x_gemm], ids=["none", "the drop-in"])
def test_the_deep_gemm_inside_vllm_is_the_peer_when_there_is_no_other(peer, installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", installed)
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", None)
    assert "vllm.third_party.deep_gemm cannot be imported" in bench.libraries.why_no_deep_gemm()
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", peer)
    assert bench.libraries.why_no_deep_gemm() is None and bench.DEEP_GEMM.module is peer
