"""The dense GEMMs."""

import random

import pytest
import torch
from calls import ROWS, K, N, far, formats, on_gpu, padded, shifted, twin, unguarded, with_part

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.testing import BF16, FORMATS, Guarded, Random, same_bits
from sm12x_gemm.testing.checker import is_poison

pytest_plugins = "call_fixtures"


@formats("float32", "packed", "packed-float32", "float32-rows", "float32-32x32", "mxfp8", "mxfp4", "bf16")
def test_formats_in_every_layout(device, verify, kernel, setenv, name):
    if kernel == "tile":  # SM12x has no room for the largest tile beside many scales
        setenv(TILE="128x128" if name in ("float32", "packed", "packed-float32", "bf16") else "128x96")
    for layout, m in (("mn", ROWS[kernel]), ("row", 5), ("strided", 11)):
        verify(testing.dense(m, N, K, device, FORMATS[name], layout=layout))


@formats("packed", "float32-32x32", "packed-mxfp8", "mxfp4")
@pytest.mark.parametrize("split", [1, 2])
def test_more_k_blocks_than_the_tile_kernel_holds_scales_for(device, verify, setenv, name, split):
    """35 blocks, so that the second half starts inside a packed word, and the last ends inside a block."""
    setenv(KERNEL="tile", TILE="64x64", SPLIT=split, NUM_SMS=2)
    verify(testing.dense(20, 136, 4384, device, FORMATS[name], layout="row" if split == 1 else "mn"))


@pytest.mark.parametrize("name", ["float32-packed", "float32-bfloat16", "packed-mxfp8", "float32-fp4"])
def test_mixed_formats(device, verify, name):
    verify(testing.dense(3, N, K, device, FORMATS[name]))


@pytest.mark.parametrize("m", [1, 8, 9, 16, 17, 33, 64, 65, 128, 129, 300])
def test_rows_with_the_default_plans(device, verify, m):
    verify(testing.dense(m, N, K, device))


@pytest.mark.parametrize("name", ["float32", "mxfp4", "bf16"])
def test_small_integers_come_out_exact(device, kernel, name):
    """No core rounds here, so this holds wgmma to every product too."""
    case, random = testing.dense(ROWS[kernel], N, K, device, FORMATS[name]), Random(device)
    for operand in (case.a, case.b):
        values, scales = (operand, None) if name == "bf16" else operand
        if values.dtype != torch.int8:
            values.copy_(random.integers(-1, 2, values.shape))
        if scales is not None:
            scales.copy_(sm12x_gemm.ceil_to_ue8m0(scales) if name == "float32" else scales & 0x01010101 | 0x7E7E7E7E)
    case.run()
    exact = twin(case)
    exact.run(reference)
    assert torch.equal(case.d, exact.d)


@pytest.mark.parametrize(("n", "k"), [(1, 16), (131, 144), on_gpu(7, 128), on_gpu(1001, 2064), on_gpu(129, 4080)])
def test_odd_sizes(device, verify, kernel, n, k):
    verify(testing.dense(ROWS[kernel], n, k, device))


@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [(torch.float16, False), (torch.float32, True), on_gpu(torch.float32, False), on_gpu(torch.bfloat16, True)],
)
def test_output_types(device, verify, kernel, dtype, accumulate):
    verify(testing.dense(ROWS[kernel], N, K, device, dtype=dtype, accumulate=accumulate, gap=8))


def test_c_may_be_d(device, verify, kernel):
    case = testing.dense(ROWS[kernel], N, K, device, dtype=torch.float32, accumulate=True)
    verify(case)
    d = case.options["c"].clone()
    sm12x_gemm.fp8_gemm_nt(case.a, case.b, d, d)
    assert same_bits(d, case.d)


@pytest.mark.parametrize(("gap", "offset"), [(24, 0), (3, 0), (0, 1)])
def test_views(device, verify, kernel, gap, offset):
    case = testing.dense(ROWS[kernel], N, K, device, layout="row")
    case.a = padded(case.a[0], 0, 16), shifted(case.a[1])
    case.b = padded(case.b[0], 0, 48), case.b[1].T.contiguous().T
    case.output = Guarded(case.d.shape, case.d.dtype, device, gap, offset)
    verify(case)


def test_the_stride_of_a_single_row_is_ignored(device, verify, kernel):
    case = testing.dense(1, N, K, device, layout="row")
    case.a = tuple(part.as_strided(part.shape, (1, 1)) for part in case.a)
    verify(case)


def test_one_scale_may_be_broadcast(device, verify, kernel):
    case = testing.dense(ROWS[kernel], N, K, device)
    case.a, case.b = (with_part(pair, 1, lambda x: x[0, 0].expand(x.shape)) for pair in (case.a, case.b))
    verify(case)


def test_float32_scales_may_be_zero_negative_or_far_from_one(device, verify, kernel):
    case = testing.dense(ROWS[kernel], N, K, device)
    case.a[1].mul_(1e-20)[1] = 0
    case.b[1].mul_(1e25)[:, 1::2] *= -1
    verify(case)


def test_nan_stays_in_its_row(device, verify, kernel):
    case = testing.dense(ROWS[kernel], N, K, device)
    verify(case)
    clean = case.d.clone()
    case.a[0].view(torch.uint8)[2, 5], case.a[1][4, 5] = 0x7F, torch.nan
    case.run()
    assert case.d[[2, 4]].isnan().all()
    assert (case.d != clean).any(1).nonzero().flatten().tolist() == [2, 4]


@pytest.mark.parametrize("part", ["a", "b", "a's scales", "b's scales", "d"])
def test_offsets_past_32_bits(device, verify, kernel, part):
    case = testing.dense(70, N, K, device, layout="row")
    if part == "d":
        case.output = unguarded(far(case.d))
    else:
        scales = int("scales" in part)
        setattr(case, part[0], with_part(getattr(case, part[0]), scales, lambda x: far(x, scales)))
    verify(case)


@pytest.mark.parametrize("sms", [1, 3])
def test_one_block_walks_many_tiles(device, verify, kernel, setenv, sms):
    setenv(NUM_SMS=sms)
    verify(testing.dense(270, N, K, device))


@pytest.mark.parametrize(
    "forced",
    [
        {"TILE": "128x128", "STAGES": 2},
        {"TILE": "64x64", "STAGES": 3},
        {"TILE": "64x128", "SPLIT": 2},
        {"TILE": "128x48", "SPLIT": 3},
        on_gpu({"TILE": "128x64", "SPLIT": 4}),
    ],
    ids=str,
)
def test_tile_shapes_rings_and_cluster_splits(device, verify, setenv, forced):
    setenv(KERNEL="tile", NUM_SMS=4, **{"SPLIT": 1} | forced)
    assert verify(testing.dense(330, N, K, device)).split == forced.get("SPLIT", 1)


def test_output_through_tma(play, verify):
    """SM12x has no room for it."""
    device, gpu = play("b200"), GPUS["b200"]
    for case, problem in (
        (testing.dense(150, N, K, device), GemmProblem(150, N, K)),
        (testing.masked([40, 0, 129], 144, N, K, device), GemmProblem(1, N, K, grouping="masked", groups=3)),
    ):
        with planner.forced(next(plan for plan in planner.possible(problem, gpu) if getattr(plan, "staged", False))):
            assert verify(case).staged


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(8))
@pytest.mark.parametrize("name", ["float32", "mxfp4", "bf16"])
def test_every_tile_and_option(device, verify, name, share):
    """A seeded sample that has every tile, with each option that it takes, whether or not the planner likes it."""
    formats = FORMATS[name]
    problem = GemmProblem(150, 520, 2208, formats.sfa, formats.sfb, formats.b_type)
    possible = planner.possible(problem, runtime.runtime_for(device).gpu)
    kinds = {
        (plan.block_m, plan.block_n, plan.cluster > 1, getattr(plan, "staged", None)): plan
        for plan in random.Random(0).sample(possible, len(possible))
    }
    for plan in list(kinds.values())[share::8]:
        with planner.forced(plan):
            verify(testing.dense(150, 520, 2208, device, formats))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(8))
@pytest.mark.parametrize("m", [16, 4096])
def test_plans_that_tuning_may_choose_are_right_for_fewer_rows_too(device, verify, m, rank):
    for plan in planner.candidates(GemmProblem(m, 2112, 1056), runtime.runtime_for(device).gpu)[rank::8]:
        with planner.forced(plan):
            for rows in (m - 3, 1):
                assert verify(testing.dense(rows, 2112, 1056, device)) == plan


@pytest.mark.parametrize("split", [2, on_gpu(4), on_gpu(8)])
def test_stream_cluster_splits(device, verify, setenv, split):
    setenv(KERNEL="stream", SPLIT=split)
    assert verify(testing.dense(5, 40, 4112, device)).split == split


@pytest.mark.parametrize(("m", "n"), [(0, N), (5, 0)])
def test_an_empty_output_launches_nothing(device, launches, m, n):
    case = testing.dense(m, n, K, device)
    assert case.run() is None
    assert not launches
    assert is_poison(case.output.storage).all()


@pytest.mark.parametrize("accumulate", [False, True])
def test_no_depth_gives_c_or_zeros(device, accumulate):
    case = testing.dense(5, N, 0, device, accumulate=accumulate)
    case.run()
    assert (case.d == case.options.get("c", 0)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": (1, 128, 128)},
        {"recipe": [1, 128, 128]},
        {"recipe": (1, 1, 128)},  # vLLM sends this with scales that are still 128 x 128
        {"recipe_a": (1, 128), "recipe_b": (128, 128)},
        {"compiled_dims": "", "disable_ue8m0_cast": True, "c": None, "alpha": None, "epilogue": None},
    ],
    ids=str,
)
def test_call_forms_give_the_same_bits(device, options):
    case = testing.dense(3, N, K, device)
    assert case.run() is None
    d = torch.zeros_like(case.d)
    sm12x_gemm.fp8_fp4_gemm_nt(list(case.a), case.b, d, **options)
    assert same_bits(d, case.d)


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_bf16_nn(device, verify, m, contiguous):
    case = testing.dense(m, N, K, device, BF16)
    case.call, case.b = "bf16_gemm_nn", case.b.T.contiguous() if contiguous == "n" else case.b.T
    verify(case)


@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_bf16_nn_gives_a_row_the_same_bits_in_any_batch(device, contiguous):
    case = testing.dense(150, N, K, device, BF16, dtype=torch.float32)
    b = case.b.T.contiguous() if contiguous == "n" else case.b.T
    sm12x_gemm.bf16_gemm_nn(case.a, b, case.d)
    for m in (1, 20):
        d = torch.empty_like(case.d[:m])
        sm12x_gemm.bf16_gemm_nn(case.a[-m:], b, d)
        assert same_bits(d, case.d[-m:])
