"""Calibration. Without a GPU, the times come from the cost model itself, for a card whose constants are known."""

import json
import random
from dataclasses import asdict, dataclass, replace
from math import exp
from statistics import geometric_mean

import pytest
from host import HostDevice

from sm12x_gemm import is_supported, testing
from sm12x_gemm.base.formats import NVFP4_SCALES
from sm12x_gemm.base.gpus import GPUS, gpu_named
from sm12x_gemm.bench import Benchmark, benchmark, gemm, linear, roofline, timing
from sm12x_gemm.cli import main
from sm12x_gemm.core import build, calibration, clusters, costs, manifest, planner, runtime, selection, tuned_plans
from sm12x_gemm.core.calibration import Calibration
from sm12x_gemm.core.costs import estimate as cost
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.gemm.cost_constants import GemmCosts
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.linear.problem import LinearProblem
from sm12x_gemm.ops.matmul.cost_constants import MatmulCosts
from sm12x_gemm.ops.matmul.matrix import Matrix
from sm12x_gemm.ops.moe.problem import MoeProblem
from sm12x_gemm.tuning import calibrator, fitting, trials, tuner

PROFILE = gpu_named("sm_120:132")
CHANGED = {"stream_cluster_us": 2.1, "stream_trip_us": 0.9, "l2_bytes_per_us": 30e3, "split_epilogue_us": 1.6}
# The card that the clock plays.
TRUE = replace(costs.changed(PROFILE, CHANGED), read_gb_s=3114, fp8_tflops=300)
MEASURED = Calibration.of(replace(PROFILE, read_gb_s=TRUE.read_gb_s), "a card").applied_to(PROFILE)

PRO = GPUS["rtx-pro-6000"]
ENTRY = Calibration(PRO.name, f"simulated {PRO.name}", 128, 6000, 100, CHANGED)
CALIBRATED = ENTRY.applied_to(PRO)
PROBLEM = GemmProblem(16, 2112, 7168)  # whose plan ENTRY changes


@pytest.fixture
def file(tmp_path, setenv):
    setenv(CACHE_DIR=tmp_path, EMULATE=None)
    return tmp_path / "calibration.json"


@pytest.fixture
def start(simulated):
    """Starts afresh on a simulated card, as a new process would."""

    def start_on(gpu, name=None):
        card = HostDevice(gpu)
        card.name = name or card.name
        runtime.runtimes[simulated] = runtime.Runtime(card)
        return runtime.runtimes[simulated]

    return start_on


# ---- The fit


def timings_of(gpu, noise=0.0, disturbed=0.0):
    draw = random.Random(0)
    return [
        fitting.Timing(problem, plan, cost(plan, problem, gpu) * exp(draw.gauss(0, noise)) * slowdown)
        for problem, rivals in trials.trials(MEASURED).items()
        for plan in rivals
        for slowdown in [3 if draw.random() < disturbed else 1]
    ]


def worst_loss(gpu):
    """Against the best that tuning could find on the true card, on the benchmark's decode shapes."""
    problems = [GemmProblem(m, n, k) for m in (1, 16) for n, k in gemm.WEIGHT_SHAPES]
    best = [min(cost(plan, problem, TRUE) for plan in planner.candidates(problem, TRUE)) for problem in problems]
    return max(cost(planner.plan(each, gpu), each, TRUE) / least for each, least in zip(problems, best, strict=True))


def test_the_fit_finds_known_constants_through_noise_and_disturbances():
    fitted = fitting.fit(MEASURED, timings_of(TRUE, noise=0.02, disturbed=0.05))
    assert fitted.fp8_tflops == pytest.approx(TRUE.fp8_tflops, rel=0.05)
    assert {name: getattr(GemmCosts.of(fitted), name) for name in CHANGED} == pytest.approx(CHANGED, rel=0.25)
    assert GemmCosts.of(fitted).tile_strip_us == GemmCosts.of(PROFILE).tile_strip_us  # only wgmma shows it
    assert fitting.mean_error(fitted, timings_of(TRUE)) < 0.01
    assert worst_loss(fitted) < 1.05 < worst_loss(PROFILE)


def test_a_card_that_is_as_its_profile_says_keeps_its_constants():
    assert fitting.fit(MEASURED, timings_of(MEASURED)) == MEASURED


@pytest.mark.parametrize("times", [[], [0.0], [float("nan")]])
def test_times_that_cannot_be_are_refused(times):
    with pytest.raises(ValueError, match="positive and finite"):
        fitting.fit(PROFILE, [fitting.Timing(PROBLEM, planner.plan(PROBLEM, PROFILE), each) for each in times])


def test_the_fit_reaches_the_plans_of_both_layers():
    slower = {"widen_fp4_us": 0.2, "ring_wait_us": 0.5, "direct_trip_us": 1.5}
    timings = [each for each in timings_of(costs.changed(MEASURED, slower)) if isinstance(each.problem, LinearProblem)]
    fitted = fitting.fit(MEASURED, timings)
    assert {name: getattr(MatmulCosts.of(fitted), name) for name in slower} == pytest.approx(slower, rel=0.4)
    matrix = Matrix(2048, 4096, "e2m1", NVFP4_SCALES)
    for shape in (LinearProblem(1, matrix), MoeProblem(1, 128, 8, matrix, "silu")):
        assert planner.all_plans(shape, fitted) != planner.all_plans(shape, MEASURED)


def shape_of(problem):
    weight = getattr(problem, "matrix", problem)
    return weight.n, weight.k


@pytest.mark.parametrize("name", ["rtx-pro-6000", "gb10", "h100"])
def test_the_trials_are_few_and_show_every_constant_that_the_card_uses(name):
    gpu = GPUS[name]
    pairs = [(plan, problem) for problem, rivals in trials.trials(gpu).items() for plan in rivals]
    assert len({plan for plan, _ in pairs}) <= 150
    others = {*gemm.WEIGHT_SHAPES, *linear.LAYER_SHAPES, *map(shape_of, trials.UNSEEN)}
    assert not {shape_of(problem) for _, problem in pairs} & others
    unseen = set()
    for constant, value in asdict(GemmCosts.of(gpu)).items():
        doubled = costs.changed(gpu, {constant: 2 * value})
        if all(cost(*pair, doubled) == cost(*pair, gpu) for pair in pairs):
            unseen.add(constant)
    hoppers_own = {"tile_pair_us", "tile_strip_us", "tile_strip_column_us", "tile_staged_output_us"}
    always_full = {"stream_room_share"} if gpu.sms < 100 else set()
    assert unseen == ({"tile_load_us"} if gpu.is_hopper else hoppers_own) | always_full


@pytest.mark.parametrize("problem", list(trials.OTHER_STREAMS), ids=trials.label)
def test_a_trial_launches_the_plan_that_its_time_is_put_down_to(simulated, monkeypatch, launches, problem):
    monkeypatch.setattr(Benchmark, "graph_length", 1)
    monkeypatch.setattr(benchmark, "FOOTPRINT_BYTES", 1)
    monkeypatch.setattr(timing, "capture", lambda calls: calls[0]())
    monkeypatch.setattr(timing, "race", lambda graphs, rounds: [7.0] * len(graphs))
    problem, held = replace(problem, n=64, k=512), runtime.runtime_for(simulated)
    before = held.gpu
    plan = next(each for each in planner.candidates(problem, before) if each != planner.plan(problem, before))
    assert calibrator._time(simulated, CALIBRATED, problem, [plan]) == ([fitting.Timing(problem, plan, 7.0)], {})
    assert set(launches) == {plan}
    assert held.gpu == before


def test_no_two_operations_give_a_constant_the_same_name():
    names = [name for kind in costs.Costs.__subclasses__() for name in (*asdict(kind()), *kind.retired)]
    assert len(names) == len(set(names)) > 0


def test_another_operation_has_its_own_constants_fitted_stored_and_read(file, monkeypatch):
    @dataclass(frozen=True)
    class CopyCosts:
        copy_launch_us: float = 2
        retired = ("copy_queue_us",)
        defaults_for, of = vars(costs.Costs)["defaults_for"], vars(costs.Costs)["of"]

    class CopyPlan:
        pass

    calibration.FILE.update(file, [older := replace(ENTRY, device="timed by an older release")])
    kinds = [*costs.Costs.__subclasses__(), CopyCosts]  # a real subclass would outlive the test
    monkeypatch.setattr(costs.Costs, "__subclasses__", lambda: kinds)
    costs.estimate.register(CopyPlan, lambda plan, problem, gpu: CopyCosts.of(gpu).copy_launch_us)
    fitted = fitting.fit(PRO, [fitting.Timing(PROBLEM, CopyPlan(), 3.0)] * 20)
    entry = Calibration.of(fitted, "a card")
    calibration.FILE.update(file, [replace(entry, costs=entry.costs | {"copy_queue_us": 1})])
    gpu = calibration.applied(PRO, "a card")
    assert CopyCosts.of(gpu).copy_launch_us == pytest.approx(3, rel=0.01)
    assert GemmCosts.of(gpu) == GemmCosts.of(PRO)
    assert CopyCosts.of(calibration.applied(PRO, older.device)) == CopyCosts()


# ---- The command


@pytest.fixture
def calibrate(file, start, setenv, monkeypatch):
    """Runs the command as an H100 that emulates PROFILE. No kernel is run: each graph is its own time."""
    monkeypatch.setattr(trials, "WEIGHTS", trials.WEIGHTS[:3])
    monkeypatch.setattr(trials, "LAYERS", trials.LAYERS[:1])
    monkeypatch.setattr(trials, "UNSEEN", trials.UNSEEN[:2])
    monkeypatch.setattr(fitting, "MAX_STEPS", 3)
    monkeypatch.setattr(build, "build_all", lambda *_, **__: None)
    monkeypatch.setattr(roofline, "measure_read_gb_s", lambda device: TRUE.read_gb_s)
    monkeypatch.setattr(Benchmark, "graph_length", 1)
    monkeypatch.setattr(Benchmark, "check", lambda *_, **__: None)
    monkeypatch.setattr(Benchmark, "graph", lambda case, pdl: cost(planner.forced_plans[-1], case.problem, TRUE))
    monkeypatch.setattr(timing, "race", lambda graphs, rounds=7: graphs)
    setenv(EMULATE=PROFILE.name)

    def run(*arguments):
        start(GPUS["h100"])
        return main(["calibrate", *arguments])

    return run


def test_what_is_measured_under_emulation_serves_that_emulation_alone(calibrate, file, start, setenv, capsys):
    calibration.FILE.update(file, [ENTRY])
    assert calibrate() == 0
    assert "EMULATED" in capsys.readouterr().out
    kept, new = calibration.FILE.read(file)
    assert (kept, new.gpu, new.device) == (ENTRY, "sm_120:132 on h100", "simulated h100")
    gpu = start(GPUS["h100"]).gpu
    assert (gpu.read_gb_s, gpu.l2_mb, gpu.fp8_tflops) == (3114, 50, pytest.approx(300, rel=0.1))
    setenv(EMULATE=None)
    assert not start(GPUS["h100"]).gpu.is_calibrated
    assert not start(PROFILE, "simulated h100").gpu.is_calibrated
    assert not calibration.all_applied(PROFILE)


def test_plans_that_turn_out_slower_are_not_stored(calibrate, file, monkeypatch, capsys):
    def compare(device, gpu, problem):
        return calibrator.Comparison(problem, 10, 10.2), {}

    monkeypatch.setattr(calibrator, "_compare", compare)
    assert calibrate() == 0
    assert "default plans are faster" in capsys.readouterr().out
    assert not calibration.FILE.read(file)


def test_a_wrong_result_is_named_and_nothing_is_stored(calibrate, file, monkeypatch, capsys):
    def check(case, pdl):
        if getattr(planner.forced_plans[-1], "split", 1) > 1:
            raise testing.Mismatch("element [0, 3] is wrong")

    monkeypatch.setattr(Benchmark, "check", check)
    assert calibrate() == 1
    told = capsys.readouterr().err
    assert "GemmStreamPlan(" in told and "[0, 3]" in told
    assert not calibration.FILE.read(file)


@pytest.mark.parametrize("command", ["calibrate", "report"])
@pytest.mark.parametrize(("name", "value"), [("BATCH_INVARIANT", 1), ("NUM_SMS", 8), ("PDL", 0), ("SPLIT", 2)])
def test_settings_that_would_falsify_the_times_are_refused(setenv, capsys, command, name, value):
    setenv(**{name: value})
    assert main([command]) == 1
    assert f"SM12X_GEMM_{name} " in capsys.readouterr().err


def test_a_file_that_cannot_be_used_fails_before_the_work(calibrate, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibrator, "calibrate", lambda *_: pytest.fail("it went on"))
    (tmp_path / "notes").write_text("mine")
    assert calibrate("--output", str(tmp_path / "notes")) == 1
    assert "not valid JSON" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_what_is_tuned_under_emulation_serves_that_emulation_alone(calibrate, start, setenv, tmp_path, monkeypatch):
    setenv(RECORD=tmp_path / "run")
    manifest.record(problem := GemmProblem(8, 64, 256))
    fast = planner.candidates(problem, PROFILE)[1]
    monkeypatch.setattr(tuner, "microseconds", lambda case, rivals, *_: [5 if p == fast else 10 for p in rivals])
    monkeypatch.setattr(planner, "candidates", lambda *_: (fast,))
    held = start(GPUS["h100"])
    assert main(["tune", "--manifest", str(tmp_path / "run"), "--max-m", "8"]) == 0
    assert [choice.gpu for choice in tuned_plans.FILE.read(tuned_plans.FILE.path())] == ["sm_120:132 on h100"]
    assert selection.best(problem, held) == fast
    assert tuned_plans.tuned(problem, PROFILE) is None and tuned_plans.tuned(problem, GPUS["h100"]) is None


# ---- The file, and planning with it


def test_calls_plan_by_it_only_on_the_device_that_was_timed(file, start):
    calibration.FILE.update(file, [ENTRY])
    assert selection.best(PROBLEM, start(PRO)) == planner.plan(PROBLEM, CALIBRATED) != planner.plan(PROBLEM, PRO)
    assert selection.best(PROBLEM, start(PRO, "its Max-Q edition")) == planner.plan(PROBLEM, PRO)


@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(256, 2112, 7168),
        LinearProblem(256, Matrix(2112, 7168, "e2m1", NVFP4_SCALES)),
        MoeProblem(256, 256, 8, Matrix(1024, 2048, "e2m1", NVFP4_SCALES), "silu"),
    ],
    ids=lambda problem: problem.kind,
)
def test_batch_invariant_plans_ignore_it(problem):
    def planned(problem, gpu):
        return planner.all_plans(problem, gpu), [planner.plan(replace(problem, m=m), gpu) for m in range(1, 2000, 37)]

    starved = replace(CALIBRATED, read_gb_s=100)
    assert planned(problem, starved) != planned(problem, PRO)
    assert planned(problem.batch_invariant(), starved) == planned(problem.batch_invariant(), PRO)


def test_a_calibrated_weight_has_up_to_ten_kernels():
    confirmed = Calibration.of(PRO, "a card").applied_to(PRO)
    assert [len(planner.all_plans(PROBLEM, gpu)) for gpu in (PRO, confirmed)] == [8, 10]


def test_without_compiling_a_plan_that_is_not_cached_gives_way_to_the_default(file, start, setenv, monkeypatch):
    calibration.FILE.update(file, [ENTRY])
    setenv(NO_COMPILE=1)
    held = start(PRO)
    cache = {plan.source(held.target) for plan in planner.all_plans(PROBLEM, PRO)}
    monkeypatch.setattr(build, "cached", lambda source: b"code" if source in cache else None)
    assert selection.best(PROBLEM, held) == planner.plan(PROBLEM, PRO)
    assert set(selection.for_every_m(PROBLEM, held)) == set(planner.all_plans(PROBLEM, PRO))
    cache.add(planner.plan(PROBLEM, CALIBRATED).source(held.target))
    assert selection.best(PROBLEM, held) == planner.plan(PROBLEM, CALIBRATED)


@pytest.fixture
def prewarm(file, setenv, tmp_path, monkeypatch):
    """The sources that prewarm would build for PROBLEM, with no GPU."""

    def run(name):
        sources = set()
        setenv(RECORD=tmp_path / "run")
        manifest.record(PROBLEM)
        monkeypatch.setattr(build, "build_all", lambda given, *_, **__: sources.update(given) or build.Counts(0, 0))
        assert main(["prewarm", "--manifest", str(tmp_path / "run"), "--gpu", name]) == 0
        return sources

    return run


def sources_of(*gpus):
    return {plan.source(Target.of(gpu.arch)) for gpu in gpus for plan in planner.all_plans(PROBLEM, gpu)}


def test_prewarm_builds_the_calibrated_plans_the_defaults_and_the_cluster_probe(file, prewarm):
    assert not sources_of(CALIBRATED) <= prewarm(PRO.name)
    calibration.FILE.update(file, [ENTRY])
    assert {*sources_of(CALIBRATED, PRO), clusters.source(PRO.arch)} <= prewarm(PRO.name)


def test_arch_and_sms_still_serve_a_card_that_has_a_profile(file, prewarm, start):
    card = start(gpu_named("sm_120:70"), "NVIDIA RTX PRO 4000 Blackwell SFF Edition").card
    assert card == GPUS["rtx-pro-4000-sff"]
    assert not sources_of(card) <= prewarm("rtx-5070-ti")
    assert sources_of(card) <= prewarm("sm_120:70")
    plan = planner.candidates(PROBLEM, card)[1]
    tuned_plans.FILE.update(
        tuned_plans.FILE.path(), [tuned_plans.Choice("sm_120:70", PROBLEM, 9, tuned_plans.plan_to_json(plan))]
    )
    assert tuned_plans.tuned(PROBLEM, card) == plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_means_the_same(file, start, encoding):
    entry = asdict(ENTRY) | {"gpu": "RTX-PRO-6000 ", "device": ENTRY.device.upper(), "l2_mb": 128.0}
    file.write_text(json.dumps({"cards": [entry], "version": 1}, indent="\t"), encoding, newline="\r\n")
    assert start(PRO).gpu == CALIBRATED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2"),
        ({"cards": {}}, "must be a list"),
        ({"cards": [asdict(ENTRY)] * 257}, "at most 256"),
        ({"cards": [{"gpu": "gb10"}]}, "card 1: it has the fields"),
        *(
            ({"cards": [asdict(ENTRY) | fields]}, message)
            for fields, message in (
                ({"device": 0}, "device is 0, but must be a name"),
                ({"read_gb_s": 0}, "read_gb_s is 0, but must be a number from 1 to 100000"),
                ({"fp8_tflops": float("nan")}, "fp8_tflops is NaN"),
                ({"l2_mb": "96"}, 'l2_mb is "96"'),
                ({"costs": {"stream_trip_us": -1}}, "stream_trip_us is -1"),
                ({"costs": {"trip": 1}}, 'unknown field "trip"'),
            )
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_an_error_if_named_and_a_warning_if_not(file, start, setenv, simulated, change, message):
    file.write_text(json.dumps({"version": 1, "cards": []} | change))
    with pytest.warns(UserWarning, match=f"running uncalibrated.*{message}"):
        assert start(PRO).gpu == PRO
    setenv(CALIBRATION=file)
    assert message in is_supported(simulated).reason
    with pytest.raises(ValueError, match=f"SM12X_GEMM_CALIBRATION.*{message}"):
        selection.best(PROBLEM, start(PRO))


def test_whatever_the_fit_can_give_can_be_stored(file):
    for gpu in GPUS.values():
        for factor in (exp(-fitting.MAX_CHANGE), exp(fitting.MAX_CHANGE)):
            fitted = costs.changed(gpu, {name: value * factor for name, value in costs.all_in_force(gpu).items()})
            entry = Calibration.of(replace(fitted, fp8_tflops=gpu.fp8_tflops * factor), "a card")
            calibration.FILE.update(file, [entry])
            assert entry in calibration.FILE.read(file)


@pytest.mark.gpu
def test_calibrated_plans_are_within_5_percent_of_the_tuned_ones_on_unseen_decode_shapes(device, setenv, tmp_path):
    card, file = runtime.runtime_for(device).card, tmp_path / "calibration.json"
    setenv(CALIBRATION=file, EMULATE=None if card.is_sm12x else f"sm_120:{card.sms}")
    assert main(["calibrate"]) == 0
    setenv()
    gpu, losses = runtime.runtime_for(device).gpu, {}
    assert gpu.is_calibrated
    for problem in (GemmProblem(m, n, k) for m in (1, 16) for n, k in gemm.WEIGHT_SHAPES):
        result = tuner.tune(tuner.Span(problem, range(problem.m, problem.m + 1)), gpu, device)
        losses[trials.label(problem)] = result.default_us / result.tuned_us
    assert geometric_mean(losses.values()) <= 1.05, losses
