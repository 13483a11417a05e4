"""What @operation gives any call, shown on one that has two launches and a scratch tensor between them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import manifest, planner, runtime, stored, survey
from sm12x_gemm.core.launch import Launch, choose
from sm12x_gemm.core.operation import operation
from sm12x_gemm.core.parameters import I32, POINTER, Struct
from sm12x_gemm.core.plan import Target
from sm12x_gemm.jit import nvrtc
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.logits.plan import SchedulePlan
from sm12x_gemm.ops.logits.problem import ScheduleProblem
from sm12x_gemm.ops.topk.problem import TopkProblem

SAMPLES = testing.samples(testing.Sizes(n=128, k=256, few_rows=5, many_rows=40, keys=300))


@operation("schedule_of_a_schedule", inputs=("lengths",), outputs=("out",))
def twice(arguments):
    plan, workers = choose(ScheduleProblem(), arguments), len(arguments.tensors["out"]) - 1
    arguments.scratch("unused", (3,), torch.uint8)
    middle = arguments.scratch("middle", (4, 2), torch.int32)
    first = {"lengths": "lengths", "schedule": "middle", "requests": len(arguments.tensors["lengths"]), "workers": 3}
    second = {"lengths": "middle", "schedule": "out", "requests": middle.numel(), "workers": workers}
    return [Launch(plan, 1, fields | {"lengths_each": 1}) for fields in (first, second)]


def test_launches_run_in_order_through_scratch_eagerly_and_compiled(device, launches):
    def call(lengths):
        twice("twice", [lengths], [out := lengths.new_empty(6, 2)])
        return out

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    lengths, targets = torch.tensor([900_000, 5, 400_000], dtype=torch.int32, device=device), []
    middle = reference.get_paged_mqa_logits_metadata(lengths, 64, 3)
    expected = reference.get_paged_mqa_logits_metadata(middle.flatten(), 64, 5)
    for function in (call, call, torch.compile(call, backend=backend, fullgraph=True)):
        assert torch.equal(function(lengths), expected)
    assert len(launches) == 6
    assert "sm12x_gemm.schedule_of_a_schedule.default" in targets


def test_a_forced_plan_runs_only_the_launch_that_it_is_for(device, launches):
    problem, gpu = GemmProblem(3, 200, 672), runtime.runtime_for(device).gpu
    rival = next(plan for plan in planner.candidates(problem, gpu) if plan != planner.plan(problem, gpu))
    cases = [testing.dense(3, 200, 672, device), testing.dense(3, 64, 256, device), testing.prenorm(5, 8, 64, device)]
    with planner.forced(rival):
        for case in cases:
            case.run()
            case.check()
    assert [plan == rival for plan in launches] == [True, False, False]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_kernel_that_is_possible_for_a_launch_takes_its_fields(simulated, monkeypatch, name):
    """A helper that is built along with a problem's kernels must not be taken for one of them."""
    problems, case = [], SAMPLES[name](simulated)
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda *arguments: lambda *arguments: None)
    monkeypatch.setattr(manifest, "record", problems.append)
    case.run()
    gpu = runtime.runtime_for(simulated).gpu
    for plan in {plan.kernel: plan for problem in problems for plan in planner.possible(problem, gpu)}.values():
        with planner.forced(plan):
            case.run()
    assert problems


def test_a_struct_that_differs_from_the_kernels_does_not_compile(monkeypatch):
    swapped = Struct(schedule=POINTER, lengths=POINTER, requests=I32, lengths_each=I32, workers=I32)
    monkeypatch.setattr(SchedulePlan, "parameters", swapped)
    with pytest.raises(nvrtc.NvrtcError, match="static assertion"):
        nvrtc.compiler_for("sm_120a").compile(SchedulePlan().source(Target.of("sm_120a")))


def test_a_field_left_out_of_a_launch_is_named():
    with pytest.raises(KeyError, match="rows"):
        list(Struct(x=POINTER, rows=I32).locate({"x": None}))


def test_what_was_stored_before_a_field_came_stands_for_its_default():
    @dataclass(frozen=True)
    class Grown:
        problem: GemmProblem
        sides: tuple[bool, bool]
        new: int = 1

    value = Grown(GemmProblem(1, 8, 16), (True, False))
    old = {"problem": {"m": 1, "n": 8, "k": 16}, "sides": [True, False]}
    assert stored.is_stored_as(value, old)
    for other in (replace(value, new=2), replace(value, problem=GemmProblem(1, 8, 16, groups=2))):
        assert not stored.is_stored_as(other, old)
    assert not stored.is_stored_as(value, {"problem": old["problem"]})


def test_a_survey_takes_meta_tensors_and_leaves_other_threads_alone(simulated):
    def top_k(device):
        return sm12x_gemm.indexer_topk(torch.ones(1, 1, device=device), torch.ones(1, device=device).int(), 2)

    def survey_and_serve():
        top_k("meta")
        with ThreadPoolExecutor() as pool:
            assert pool.submit(top_k, simulated).result().tolist() == [[0, -1]]

    assert survey.problems_of(survey_and_serve, GPUS["gb10"]) == [TopkProblem().for_any_m()]
