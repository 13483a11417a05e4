"""The plans of `linear` and `moe` that keep tokens in 16 bits: the planner's choices, and all that a tuner may pick."""

import random
from dataclasses import replace

import pytest

from sm12x_gemm import testing
from sm12x_gemm.base.formats import FLOAT32_BLOCKS, MXFP4_SCALES, NVFP4_SCALES
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.linear.problem import LinearProblem
from sm12x_gemm.ops.matmul.matrix import Matrix
from sm12x_gemm.ops.matmul.operand import could_have_whole_scales
from sm12x_gemm.ops.moe.problem import MoeProblem

FORMATS = {
    "fp8": ("e4m3", FLOAT32_BLOCKS),
    "mxfp4": ("e2m1", MXFP4_SCALES),
    "nvfp4": ("e2m1", NVFP4_SCALES),
    "bf16": ("bf16", None),
}
SIMULATED, ON_A_GPU = ["nvfp4"], [pytest.param(name, marks=pytest.mark.gpu) for name in ("fp8", "mxfp4")]


def linear_problem(m, n, k, name):
    matrix = Matrix(n, k, *FORMATS[name])
    return LinearProblem(m, matrix, whole_scales=could_have_whole_scales(matrix))


def moe_problems(m, experts, top_k, hidden, width, name):
    halves = {"silu": Matrix(2 * width, hidden, *FORMATS[name]), None: Matrix(hidden, width, *FORMATS[name])}
    return [MoeProblem(m, experts, top_k, each, kind, could_have_whole_scales(each)) for kind, each in halves.items()]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("card", ["rtx-pro-6000", "gb10", "h100"])
def test_a_few_kernels_that_fit_the_card_serve_every_number_of_tokens(card, name):
    layers = (256, 8, 7168, 256), (1024, 32, 32, 32), (1, 1, 2880, 2880), (2, 7, 4096, 14336)
    problems = [problem for layer in layers for problem in moe_problems(1, *layer, name)]
    problems += [linear_problem(1, n, k, name) for n, k in ((1, 32), (2112, 7168), (151936, 2048))]
    for problem in (*problems, *(problem.batch_invariant() for problem in problems)):
        menu = planner.all_plans(problem, GPUS[card])
        assert len(menu) <= 12
        assert all(plan.smem_bytes <= GPUS[card].smem_bytes and plan.threads <= 1224 for plan in menu)
        for m in (*range(1, 18), 63, 300, 1500, 4097, 1 << 20):
            assert planner.plan(replace(problem, m=m), GPUS[card]) in menu


def check_some_plans(case, problem, device, launches, monkeypatch):
    """The simulator compiles slowly, so it gets fewer."""
    every = planner.possible(problem, runtime.runtime_for(device).gpu)
    for plan in random.Random(problem.m).sample(every, min(len(every), 5 if device.type == "cuda" else 1)):
        monkeypatch.setattr(planner, "forced_plans", [plan])
        runtime.forget_calls()
        case.output.tensor.fill_(float("nan"))
        case.run()
        assert plan in launches
        case.check()


@pytest.mark.parametrize("name", [*SIMULATED, *ON_A_GPU, pytest.param("bf16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [1, 13, 150])
@pytest.mark.parametrize("half", [0, 1])
def test_any_plan_of_an_expert_layer_is_right(half, tokens, name, device, launches, monkeypatch):
    layer = (tokens, 3, 2, *((896, 128), (128, 896))[half])
    case = testing.moe(*layer, device, testing.WEIGHT_FORMATS[name])
    check_some_plans(case, moe_problems(*layer, name)[half], device, launches, monkeypatch)


@pytest.mark.parametrize("name", [*SIMULATED, *ON_A_GPU])
@pytest.mark.parametrize("m", [3, 13, 150])
def test_any_plan_of_a_linear_layer_is_right(m, name, device, launches, monkeypatch):
    case = testing.linear(m, 264, 1152, device, testing.WEIGHT_FORMATS[name], quantize_input=False)
    check_some_plans(case, linear_problem(m, 264, 1152, name), device, launches, monkeypatch)
