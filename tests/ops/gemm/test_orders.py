"""Operands in either major order, the einsum calls, and an output with a gap in each head."""

import pytest
import torch
from calls import K, N, on_gpu, padded, shifted, twin, with_part

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.gemm.axes import EXPRESSIONS, SUM_OF_PRODUCTS
from sm12x_gemm.testing import BF16, FORMATS, FP4_TOKEN_FORMATS, Guarded, mn_major, same_bits

pytest_plugins = "call_fixtures"

EVERY_FORMAT = FORMATS | FP4_TOKEN_FORMATS


@pytest.fixture
def kernels(launches):
    """Runs and checks a case, and returns the kernels that it launched."""

    def run(case):
        launches.clear()
        case.run()
        case.check()
        return [plan.kernel for plan in launches]

    return run


@pytest.mark.parametrize("name", ["float32", "mxfp4-mxfp4", on_gpu("packed"), on_gpu("mxfp4"), on_gpu("mxfp4-fp8")])
@pytest.mark.parametrize("order", ["nn", "tn", "tt"])
def test_every_order_gives_the_same_bits(device, kernels, name, order):
    usual = testing.dense(150, N, K, device, EVERY_FORMAT[name])
    usual.run()
    case = testing.in_order(twin(usual), order)
    assert kernels(case).count("transpose") == (2 if order == "tn" else 1)
    assert same_bits(case.d, usual.d)


@pytest.mark.parametrize(("order", "m", "transposes"), [("nn", 150, 0), ("tn", 152, 0), ("tt", 152, 0), ("tn", 150, 1)])
def test_bf16_stays_where_it_is_if_its_lines_are_aligned(device, kernels, order, m, transposes):
    assert kernels(testing.ordered(order, m, N, K, device, BF16)).count("transpose") == transposes


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["nn", "tn", "tt"])
def test_bf16_in_every_kind_of_tile(device, kernels, launches, order):
    case = testing.ordered(order, 520, 328, K, device, BF16)
    kernels(case)
    every = [plan for plan in planner.possible(launches[0].gemm, runtime.runtime_for(device).gpu) if plan.split == 1]
    for plan in {(plan.block_m, plan.block_n > 128, plan.paired, plan.wgmma): plan for plan in every}.values():
        with planner.forced(plan):
            kernels(twin(case))
        assert launches == [plan]


@pytest.mark.parametrize("name", ["float32", "bf16", "mxfp4-mxfp4"])
def test_strides_tell_the_order_and_need_no_alignment(device, kernels, name):
    case = testing.dense(150, N, K, device, EVERY_FORMAT[name])
    for side, move in (("a", shifted), ("b", lambda x: padded(x, 0, 3))):
        operand = mn_major(getattr(case, side))
        setattr(case, side, move(operand.T).T if name == "bf16" else (move(operand[0].T).T, operand[1]))
    assert kernels(case).count("transpose") == 2


def test_one_column_as_a_row(device, kernels):
    case = testing.dense(1, N, K, device)
    case.a = with_part(case.a, 0, lambda x: padded(x.T.contiguous(), 0, 4).T)
    assert "transpose" in kernels(case)


def test_a_matrix_needs_a_contiguous_dimension(device, refuse):
    case = testing.dense(13, N, K, device)
    case.a = with_part(case.a, 0, lambda x: x.new_empty((13, 2 * K))[:, ::2])
    refuse(case, r"\ba\b.*strides \(1344, 2\)")


@pytest.mark.parametrize("name", ["mxfp4", "bf16", on_gpu("float32")])
def test_experts_with_transposed_weights(device, kernels, name):
    case = testing.in_order(testing.contiguous([3, 0, 130], N, K, device, FORMATS[name], psum=True), "nn")
    assert ("transpose" in kernels(case)) == (name != "bf16")


@pytest.mark.parametrize("name", ["float32-rows", "bf16"])
@pytest.mark.parametrize("expr", EXPRESSIONS)
def test_einsum(device, kernels, expr, name):
    kernels(testing.expression(expr, 3, 40, 72, 272, device, FORMATS[name], dtype=torch.float32, accumulate=True))


def test_einsum_with_scales_for_blocks_of_transposed_weights(device, kernels):
    kernels(testing.expression("bhd,hdr->bhr", 2, 4, N, K, device))


@pytest.mark.parametrize(("slices", "sms"), [(7, 3), (1, 3), (5, 1), (0, 3), on_gpu(4099, None)])
def test_a_sum_of_products(device, kernels, setenv, slices, sms):
    setenv(NUM_SMS=sms)
    case = testing.expression(SUM_OF_PRODUCTS, slices, 40, 72, 136, device, BF16, dtype=torch.float32, accumulate=True)
    assert ("add_parts" in kernels(case)) == (slices > 1 and sms != 1)
    d = case.options["c"].clone()
    sm12x_gemm.einsum(" bmk, bnk -> mn", case.a, case.b, d, d)
    assert same_bits(d, case.d)


def test_bad_einsums(device, refuse):
    case = testing.expression(SUM_OF_PRODUCTS, 3, 40, 72, 136, device, BF16)
    case.b = case.b[:2]
    refuse(case, r"\bb\b.*\(2, 72, 136\).*\(3, 72, 136\)")
    case.before = ("bmk,bnk->nm",)
    refuse(case, r"expr.*nm.*bhd,bhr->hdr")


@pytest.mark.parametrize("splits", [(128, 64, 128), (24, 8, 40), (5, 3, 0), on_gpu((0, 64, 64))])
def test_a_gap_in_each_head(device, verify, kernel, setenv, splits):
    setenv(TILE="128x128" if kernel == "tile" else None)
    verify(testing.skipping_heads(splits, 13 if kernel == "stream" else 40, 3, 256, device))


@pytest.mark.parametrize("splits", [(128, 64), (128, -64, 128), (0, 8, 0), (100, 64, 128), "abc", None])
def test_bad_head_splits(device, refuse, splits):
    case = testing.skipping_heads((128, 64, 128), 4, 2, 256, device)
    case.after = (splits,)
    refuse(case, "head_splits")


def test_d_must_have_room_for_the_gaps(device, refuse):
    case = testing.skipping_heads((128, 64, 128), 4, 2, 256, device)
    case.output = Guarded((4, 512), torch.bfloat16, device)
    refuse(case, r"\bd\b.*\(4, 640\)")
