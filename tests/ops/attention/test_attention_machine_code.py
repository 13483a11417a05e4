"""The attention plans that no sample reaches, whose sums and queries take nearly all registers."""

import pytest
from sass import listings

from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.attention.problem import AttentionProblem


def listing(name, heads, layout, dim):
    gpu = GPUS[name]
    plan = planner.plan(AttentionProblem(4096, heads, layout, dim), gpu)
    return listings([plan.source(Target.of(gpu.arch))])[0]


@pytest.mark.parametrize(
    ("heads", "layout", "dim"),
    [(16, "v32", 576), (32, "v32", 576), (32, "v4", 512), (32, "v41", 512), (32, "bf16", 576)],
)
def test_on_sm_120(heads, layout, dim):
    sass = listing("rtx-pro-6000", heads, layout, dim)
    assert not sass.find(r"LDL|STL|CALL\.ABS")
    assert not any(each.is_a("LDG|STG|LD|ST|LDGSTS") for each in sass.reachable_without("ACQBULK"))


@pytest.mark.parametrize("heads", [8, 16])
def test_no_address_is_tested_too_soon_on_hopper(heads):
    assert not list(listing("h100", heads, "v4", 512).zeros_read_too_soon())
