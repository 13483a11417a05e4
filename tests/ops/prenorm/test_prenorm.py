"""tf32_hc_prenorm_gemm."""

import pytest
import torch
from calls import far, on_gpu, padded

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.prenorm.problem import PrenormProblem

pytest_plugins = "call_fixtures"


@pytest.mark.parametrize("m", [1, 17, 130])
@pytest.mark.parametrize("splits", [None, 1, 3, 16])  # 16 is more than there are blocks of 64
def test_every_slice_is_written(device, verify, m, splits):
    verify(testing.prenorm(m, 24, 704, device, splits))


@pytest.mark.parametrize(("n", "k"), [(8, 64), on_gpu(32, 4096), on_gpu(16, 28672)])
def test_other_sizes(device, verify, n, k):
    verify(testing.prenorm(5, n, k, device, 2))


@pytest.mark.parametrize("n", [24, on_gpu(40)])
def test_every_plan(device, verify, n):
    """The default takes the tallest only with thousands of rows."""
    for plan in planner.all_plans(PrenormProblem(70, n, 704), runtime.runtime_for(device).gpu):
        with planner.forced(plan):
            assert verify(testing.prenorm(70, n, 704, device, 2)) == plan


def test_small_integers_come_out_exact(device):
    case, random = testing.prenorm(17, 24, 704, device, 3), testing.Random(device)
    case.a.copy_(random.integers(-8, 9, case.a.shape))
    case.b.copy_(random.integers(-1023, 1024, case.b.shape))  # more bits than bf16 has
    assert (
        sm12x_gemm.tf32_hc_prenorm_gemm(case.a, case.b, case.output.tensor, case.squares.tensor, num_splits=3) is None
    )
    assert torch.equal(case.output.tensor.double().sum(0), case.a.double() @ case.b.double().T)
    assert torch.equal(case.squares.tensor.double().sum(0), case.a.double().square().sum(1))


def test_views_and_offsets_past_32_bits(device, verify):
    case = testing.prenorm(17, 24, 704, device)
    case.a, case.b = far(case.a), padded(case.b, 0, 4)
    verify(case)


def test_no_rows_launch_nothing(device, launches):
    testing.prenorm(0, 24, 704, device, 3).run()
    assert not launches
