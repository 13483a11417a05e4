"""The planner's choices for real models, which need no GPU."""

from dataclasses import replace
from itertools import product

import pytest

from sm12x_gemm.base.gpus import GPUS, SM12X_NAMES
from sm12x_gemm.core import planner
from sm12x_gemm.ops.gemm.costs import cost
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.gemm.tile import GemmTilePlan

# N to its Ks: the dense weights of DeepSeek R1, V3.2 and V4-Flash, GLM-5.1 and Qwen3-30B, at tensor parallel 1 to 8.
WEIGHTS = {
    512: (4096, 6144, 7168),
    768: (2048,),
    1024: (4096, 6144, 7168),
    1280: (2048,),
    1536: (4096,),
    2048: (512, 1024, 2048, 4096, 6144, 7168),
    2112: (7168,),
    2560: (2048,),
    2624: (6144,),
    3072: (1536, 6144),
    3584: (512,),
    4096: (256, 512, 1024, 2048, 4096, 6144, 7168, 8192),
    4608: (7168,),
    5120: (2048,),
    6144: (256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384),
    7168: (256, 512, 1024, 2048, 2304, 4096, 4608, 8192, 9216, 16384, 18432),
    8192: (512, 1024, 1536, 2048),
    9216: (7168,),
    12288: (1536, 6144),
    14336: (512,),
    16384: (512, 1024, 2048),
    18432: (7168,),
    24576: (1536, 6144),
    28672: (512,),
    32768: (512, 1024),
    36864: (7168,),
}
SHAPES = [(n, k) for n, depths in WEIGHTS.items() for k in depths]


@pytest.mark.parametrize("name", SM12X_NAMES)
def test_an_sm12x_decode_plan_has_a_cluster_only_where_that_pays(name):
    gpu, clustered = GPUS[name], set()
    for (n, k), m in product(SHAPES, (6, 12)):  # the numbers of rows that the stream kernels are chosen for
        plan = planner.plan(problem := GemmProblem(m, n, k), gpu)
        if plan.cluster > 1:
            clustered.add((n, k))
            alone = planner.plan(problem, replace(gpu, max_cluster=1))
            assert cost(plan, problem, gpu) <= 0.97 * cost(alone, problem, gpu)
    assert len(clustered) < len(SHAPES) / 4
    assert gpu.sms < 100 or (512, 7168) in clustered  # too narrow to fill a large card otherwise


@pytest.mark.parametrize("name", [*SM12X_NAMES, "h100"])
def test_a_few_kernels_that_fit_the_card_serve_every_m(name):
    gpu = GPUS[name]
    for n, k in SHAPES[::7]:
        menu = planner.all_plans(GemmProblem(1, n, k), gpu)
        assert len(menu) <= (10 if gpu.is_hopper else 8)
        assert {planner.plan(GemmProblem(m, n, k), gpu) for m in (*range(1, 600, 7), 4097, 1 << 20)} <= set(menu)
        assert all(plan.smem_bytes <= gpu.smem_bytes for plan in menu)
        assert gpu.is_hopper or not any(isinstance(plan, GemmTilePlan) and (plan.wgmma or plan.paired) for plan in menu)
