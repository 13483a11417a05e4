import json
import warnings
from dataclasses import replace

import pytest

from sm12x_gemm import get_theoretical_mk_alignment_for_contiguous_layout, testing
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.bench import Benchmark
from sm12x_gemm.cli import main
from sm12x_gemm.core import build, manifest, planner, runtime, tuned_plans
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.tuning import tuner

GPU = GPUS["rtx-5090"]
PROBLEM = GemmProblem(16, 64, 256)
PACKED = ScaleFormat("packed", 1, 128)
# A call for each kind of problem that is tuned, by its number of rows.
TUNABLE = {
    "gemm": lambda rows, device: testing.dense(rows, 64, 256, device),
    "linear": lambda rows, device: testing.linear(rows, 128, 256, device, testing.WEIGHT_FORMATS["nvfp4"]),
    "moe": lambda rows, device: testing.moe(rows, 4, 2, 128, 128, device, testing.WEIGHT_FORMATS["nvfp4"]),
}


@pytest.fixture(autouse=True)
def file(tmp_path, setenv):
    setenv(TUNING=tmp_path / "tuning.json")
    tuned_plans.FILE.update(tmp_path / "tuning.json")
    return tmp_path / "tuning.json"


def rival(problem, gpu):
    return next(plan for plan in planner.candidates(problem, gpu) if plan not in planner.all_plans(problem, gpu))


def store(file, problem=PROBLEM, gpu=GPU, from_m=9, **changes):
    tuned_plans.FILE.update(
        file, [tuned_plans.Choice(gpu.name, problem, from_m, tuned_plans.plan_to_json(rival(problem, gpu)) | changes)]
    )
    return rival(problem, gpu)


def test_a_stored_plan_serves_its_range_on_its_card_alone(file):
    plan = store(file)
    assert [tuned_plans.tuned(replace(PROBLEM, m=m), GPU) for m in (8, 9, 16, 17)] == [None, plan, plan, None]
    assert tuned_plans.tuned(PROBLEM, GPUS["rtx-pro-6000"]) is None
    for change in (dict(n=128), dict(sfa=PACKED), dict(invariant=True)):
        assert tuned_plans.tuned(replace(PROBLEM, **change), GPU) is None


@pytest.mark.parametrize("change", [{"stages": 99}, {"block_m": "1; }"}, {"kernel": "../probe"}, {"new_field": 1}])
def test_a_plan_that_is_not_offered_is_passed_over(file, change):
    store(file, **change)
    with pytest.warns(UserWarning, match="does not offer"):
        assert tuned_plans.tuned(PROBLEM, GPU) is None


@pytest.mark.parametrize("make", TUNABLE.values(), ids=TUNABLE)
def test_a_range_edited_to_start_at_one_row_never_brings_a_plan_that_cannot_run(simulated, file, monkeypatch, make):
    problems, gpu = [], runtime.runtime_for(simulated).gpu
    monkeypatch.setattr(manifest, "record", problems.append)
    make(32, simulated).run()
    stored = {problem: planner.plan(problem, gpu) for problem in problems if problem.is_tunable}
    choices = [tuned_plans.Choice(gpu.name, each, 1, tuned_plans.plan_to_json(plan)) for each, plan in stored.items()]
    tuned_plans.FILE.update(file, choices)
    assert choices and all(tuned_plans.tuned(problem, gpu) == plan for problem, plan in stored.items())
    runtime.forget_calls()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not offer at every size from 1 to")
        (case := make(2, simulated)).run()
    case.check()


def test_a_plan_that_is_not_offered_for_these_rows_is_passed_over_for_the_next_choice(file, monkeypatch):
    few = replace(PROBLEM, m=8)
    wide, narrow = planner.candidates(PROBLEM, GPU)[:2]
    monkeypatch.setattr(planner, "possible", lambda problem, gpu: (wide, narrow) if problem.m > 8 else (narrow,))
    monkeypatch.setattr(tuned_plans, "_can_run", tuned_plans._can_run.__wrapped__)
    stored = {PROBLEM: wide, few: narrow}
    choices = [tuned_plans.Choice(GPU.name, each, 1, tuned_plans.plan_to_json(plan)) for each, plan in stored.items()]
    tuned_plans.FILE.update(file, choices)
    assert tuned_plans.tuned(PROBLEM, GPU) == wide
    with pytest.warns(UserWarning, match="does not offer at every size from 1 to 16 rows"):
        assert tuned_plans.tuned(few, GPU) == narrow


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "choices": []}, "version is 2"),
        ({"version": 1}, "must be a list"),
        ({"version": 1, "choices": [[]]}, "choice 1: it must be an object"),
        ({"version": 1, "choices": [{"gpu": "gb10", "plan": {}, "problem": {"kind": "schedule"}}]}, "not tuned"),
    ],
)
def test_a_bad_file_is_an_error_if_named_and_a_warning_if_not(file, setenv, content, message):
    file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"SM12X_GEMM_TUNING.*{message}"):
        tuned_plans.tuned(PROBLEM, GPU)
    setenv(TUNING=None, CACHE_DIR=file.parent)
    with pytest.warns(UserWarning, match=f"running untuned.*{message}"):
        assert tuned_plans.tuned(PROBLEM, GPU) is None


def test_prewarm_builds_tuned_plans_of_every_alignment(file, setenv, tmp_path, monkeypatch):
    problem = GemmProblem(256, 64, 256, grouping="indexed", groups=16, alignment=32)
    plan, sources = store(file, problem), []
    setenv(RECORD=tmp_path / "run", EMULATE=None)
    manifest.record(replace(problem, alignment=64))
    monkeypatch.setattr(build, "build_all", lambda given, *_, **__: sources.extend(given) or build.Counts(0, 0))
    assert main(["prewarm", "--manifest", str(tmp_path / "run"), "--gpu", GPU.name]) == 0
    assert plan.source(Target.of(GPU.arch)) in sources
    assert tuned_plans.tuned(replace(problem, alignment=64), GPU) is None


def test_spans_cover_every_m_once():
    assert [m for span in tuner.spans(PROBLEM, 1000, GPUS["h100"]) for m in span.rows] == list(range(1, 1025))


@pytest.mark.parametrize("groups", [8, 32, 256])
def test_spans_cover_the_buffers_that_vllm_makes(groups):
    spans = list(tuner.spans(replace(PROBLEM, grouping="indexed", groups=groups), 8192, GPUS["h100"]))
    for routed in range(8, 8 * 8192 + 1, 8):
        alignment = get_theoretical_mk_alignment_for_contiguous_layout(routed, groups)
        m = -(-(routed + min(routed, groups) * (alignment - 1)) // alignment) * alignment
        assert sum(span.top.alignment == alignment and m in span.rows for span in spans) == 1


@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(8, 64, 256, PACKED, PACKED),
        GemmProblem(8, 64, 256, grouping="batched", groups=2),
        GemmProblem(8, 64, 256, PACKED, grouping="masked", groups=2),
        GemmProblem(256, 64, 256, grouping="psum", groups=16, alignment=32),
        GemmProblem(256, 64, 256, PACKED, ScaleFormat("packed", 1, 32), "e2m1", "bf16", "indexed", 16, 32),
    ],
    ids=lambda problem: problem.grouping,
)
def test_a_timed_case_is_the_problem_that_it_stands_for(device, monkeypatch, problem):
    met = []
    monkeypatch.setattr(manifest, "record", met.append)
    runtime.forget_calls()
    assert tuner.can_tune(problem)
    tuner.benchmark_for(problem, device).check()
    assert met == [problem]


@pytest.fixture
def race(monkeypatch, simulated):
    """Tunes 9 to 16 rows with a clock on which the default takes 10 us and one rival what `times` says for each m."""

    def tune(times, wrong_at=()):
        def check(case, **_):
            if planner.forced_plans == [fast] and case.problem.m in wrong_at:
                raise testing.Mismatch("wrong")

        def clock(case, rivals, rounds=7):
            return [times[case.problem.m] if plan == fast else 10 for plan in rivals]

        monkeypatch.setattr(tuner, "microseconds", clock)
        monkeypatch.setattr(Benchmark, "check", check)
        result = tuner.tune(tuner.Span(PROBLEM, range(9, 17)), GPU, simulated)
        assert result.plan in (None, fast)
        return result.plan and result.from_m, len(result.wrong)

    fast = rival(PROBLEM, GPU)
    return tune


def test_a_rival_is_not_stored_for_rows_at_which_it_is_not_offered(race, monkeypatch):
    possible = planner.possible
    monkeypatch.setattr(planner, "possible", lambda problem, gpu: possible(problem, gpu) if problem.m > 9 else ())
    assert race({16: 8, 13: 8, 9: 8}) == (13, 0)


def test_a_rival_is_kept_only_where_it_is_right_and_faster(race):
    assert race({16: 8, 13: 8, 9: 9}) == (9, 0)
    assert race({16: 8, 13: 8, 9: 11}) == (13, 0)
    assert race({16: 8, 13: 11, 9: 8}) == (16, 0)
    assert race({16: 9.9}) == (None, 0)
    assert race({16: 1}, wrong_at=[16]) == (None, 1)
    assert race({16: 1, 13: 1}, wrong_at=[9]) == (None, 1)


def test_later_calls_run_what_tune_stored(simulated, file, setenv, tmp_path, monkeypatch, launches, capsys):
    setenv(RECORD=tmp_path / "run")
    manifest.record(problem := replace(PROBLEM, m=8))
    gpu = runtime.runtime_for(simulated).gpu
    store(file, gpu=GPUS["h20"])
    default, fast = planner.plan(problem, gpu), rival(problem, gpu)
    monkeypatch.setattr(planner, "candidates", lambda *_: (default, fast))
    monkeypatch.setattr(tuner, "microseconds", lambda case, rivals, *_: [5 if p == fast else 10 for p in rivals])
    monkeypatch.setattr(build, "build_all", lambda *_, **__: None)
    assert main(["tune", "--manifest", str(tmp_path / "run"), "--max-m", "8"]) == 0
    assert "10.0 ->       5.0 us" in capsys.readouterr().out
    assert [choice.gpu for choice in tuned_plans.FILE.read(file)] == ["h20", gpu.name]
    launches.clear()
    testing.dense(3, 64, 256, simulated).run()
    assert launches == [fast]


@pytest.mark.gpu
def test_tune_on_the_gpu(device, file, setenv, capsys):
    setenv(EMULATE=None)
    assert main(["tune", "--gemm", "2112x7168", "--max-m", "8"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert lines
    assert all(1 < float(line[4]) <= float(line[2]) < 1000 for line in lines)
    assert len(tuned_plans.FILE.read(file)) == sum("tuned" in line for line in lines)
