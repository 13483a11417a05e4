"""Attention by position, with a query in two parts and a value weight."""

from dataclasses import replace

import pytest
import torch
from calls import INT_MAX, INT_MIN, int32, on_gpu, padded, same_outputs, shifted, twin, unguarded

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.attention.problem import AttentionProblem
from sm12x_gemm.testing import Guarded, Mismatch, Random, same_bits
from sm12x_gemm.testing.checker import is_poison

pytest_plugins = "call_fixtures"


def checked(case, **changes):
    case = replace(case, **changes)
    case.run()
    case.check()
    return case


@pytest.mark.parametrize(
    ("layout", "dim"), [("v32", 576), on_gpu("v32", 512), on_gpu("v4", 512), on_gpu("v41", 512), on_gpu("bf16", 576)]
)
@pytest.mark.parametrize(("rows", "heads"), [(2, 5), on_gpu(1, 16), on_gpu(40, 32), on_gpu(500, 70)])
@pytest.mark.parametrize("invariant", [0, 1])
def test_it_gives_the_bits_of_the_call_on_slots(device, setenv, rows, heads, layout, dim, invariant):
    setenv(BATCH_INVARIANT=invariant)
    shape = {"layout": layout, "dim": dim, "page": 61}
    case = checked(testing.sparse_mla(rows, heads, 300, device, **shape))
    assert same_bits(case.result, testing.attention(rows, heads, 300, device, **shape).run()[0][:, 0])
    if case.q_rope is not None:
        assert same_outputs(checked(twin(case), q=torch.cat([case.q, case.q_rope], -1), q_rope=None), case)


# With these widths the splits of a row take 1, 2, 4 and all 8 of the projection's columns.
@pytest.mark.parametrize(
    ("rows", "heads", "width", "outputs"),
    [
        (9, 2, 20, 128),
        (5, 1, 300, 256),
        (3, 1, 600, 128),
        (1, 1, 1100, 128),
        *(on_gpu(rows, heads, 2048, 128) for rows in (1, 2, 4, 7, 16, 33, 300) for heads in (16, 128)),
        *(on_gpu(rows, 8, 2048, 256) for rows in (1, 4, 19)),
    ],
)
def test_a_value_weight(device, rows, heads, width, outputs):
    case = checked(testing.sparse_mla(rows, heads, width, device, outputs=outputs))
    exact = replace(case, output=unguarded(torch.empty_like(case.result, dtype=torch.float64))).run(reference)
    assert (case.result - exact).norm() / exact.norm() < 4e-3
    assert device.type == "cpu" or all(same_outputs(checked(twin(case)), case) for _ in range(3))


def test_a_position_is_looked_up_in_its_own_request(device):
    """The table is written out, with no help from the reference. Each row has one key, which is its result."""
    case = testing.sparse_mla(3, 2, 1, device, slots=8, page=2, holes=False)
    stored = case.cache.flatten(0, 2)
    stored[:, :512], stored[:, 528:] = 0x38, 0  # values of 1
    stored[:, 512:528].view(torch.float32).copy_(torch.arange(8)[:, None])
    case.block_table, case.request_ids = int32([[3, 1], [0, 2]], device), int32([1, 0, 0], device)
    case.indices = int32([[3], [0], [3]], device)
    for library in (sm12x_gemm, reference):
        assert [row.unique().tolist() for row in case.run(library)] == [[5], [6], [3]]


@pytest.mark.parametrize("outputs", [0, 128])
def test_any_positions_pages_and_requests(device, outputs):
    case, random = testing.sparse_mla(6, 2, 70, device, slots=512, outputs=outputs), Random(device)
    wild = random.integers(INT_MIN, INT_MAX, case.indices.shape) >> random.integers(0, 22, case.indices.shape)
    case.indices = torch.where((wild % 4 == 0) & (wild.abs() >= 512), wild, case.indices)
    case.block_table[:, :5] = int32([-1, 8, INT_MIN, INT_MAX, 1 << 26], device)
    case.request_ids[:4] = int32([-1, 3, INT_MIN, INT_MAX], device)
    out = checked(case).result
    assert not out[:4].any() and out[4:].any()
    for empty in (case.block_table[:0], case.block_table[:, :0]):
        assert not checked(case, block_table=empty).result.any()


def test_nan_in_one_row_reaches_no_other(device):
    case = testing.sparse_mla(3, 2, 40, device, outputs=128)
    clean = case.run().clone()
    case.q[1] = torch.nan
    assert case.run()[1].isnan().all() and same_bits(case.result[::2], clean[::2])


def test_strided_arguments(device):
    case = testing.sparse_mla(3, 2, 50, device, outputs=128)
    checked(
        case,
        q=padded(case.q.transpose(0, 1), 1, 8).transpose(0, 1),
        q_rope=padded(case.q_rope, 1, 24),
        indices=shifted(padded(case.indices, 0, 3)),
        block_table=padded(case.block_table, 0, 5),
        request_ids=padded(case.request_ids, 0, 2),
        value_weight=padded(case.value_weight.transpose(0, 1), 1, 8).transpose(0, 1),
        output=Guarded(case.output.tensor.shape, torch.bfloat16, device, 8),
    )


def test_neither_the_batch_nor_a_cap_on_the_sms_changes_a_bit(device, setenv, settings):
    setenv(BATCH_INVARIANT=1)
    batch = checked(testing.sparse_mla(10, 2, 40, device, outputs=128))
    last = {name: getattr(batch, name)[9:] for name in ("q", "q_rope", "indices", "request_ids")}
    assert same_bits(
        checked(batch, output=Guarded((1, 2, 128), torch.bfloat16, device), **last).result, batch.result[9:]
    )
    settings.set_num_sms(8)
    assert same_outputs(checked(twin(batch)), batch)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 700])
def test_every_plan(device, rows):
    case, gpu_runtime = testing.sparse_mla(rows, 70, 400, device), runtime.runtime_for(device)
    every = planner.possible(AttentionProblem(rows, 70, "v32", 576, logical=True), gpu_runtime.gpu)
    gpu_runtime.load_all(every)
    for plan in every:
        with planner.forced(plan):
            checked(twin(case))


def test_no_rows(device, launches):
    assert testing.sparse_mla(0, 2, 40, device, outputs=256).run().shape == (0, 2, 256) and not launches


REFUSED = [
    ("q", lambda x: x.half(), "q is torch.float16"),
    ("q", lambda x: x.new_zeros((2, 2, 576)), r"q has shape \(2, 2, 576\).*when q_rope"),
    ("q_rope", lambda x: None, "q has 512 dimensions, but must have 576"),
    ("q_rope", lambda x: x[..., :32], "q_rope has shape"),
    ("q_rope", lambda x: x.float(), "q_rope is torch.float32"),
    ("q_rope", shifted, "q_rope has strides"),
    ("indices", lambda x: x[:, None], "indices has shape"),
    ("block_table", lambda x: None, "block_table is a NoneType"),
    ("block_table", lambda x: x.long(), "block_table is torch.int64"),
    ("block_table", lambda x: x[:, ::2], "block_table has strides"),
    ("request_ids", lambda x: x[:1], r"request_ids has shape \(1,\)"),
    ("value_weight", lambda x: x[:, :64], "value_weight has shape.*128 or 256"),
    ("value_weight", lambda x: x[:1], "value_weight has shape.*each head"),
    ("value_weight", lambda x: x.mT.contiguous().mT, "value_weight has strides"),
    ("value_weight", lambda x: x.half(), "value_weight is torch.float16"),
    ("value_weight", lambda x: None, "out has shape"),
    ("scale", lambda x: None, "softmax_scale is a NoneType"),
    ("kv_format", lambda x: "V4", "kv_format is 'V4'"),
]


def test_refusals(device, launches):
    case = testing.sparse_mla(2, 2, 40, device, outputs=128)
    for name, change, pattern in REFUSED:
        with pytest.raises((TypeError, ValueError), match=f"sparse_mla: {pattern}"):
            replace(case, **{name: change(getattr(case, name))}).run()
    assert not launches and is_poison(case.output.storage).all()


def test_the_check_passes_the_reference_and_catches_one_lost_key(device):
    case = testing.sparse_mla(1, 2, 40, device, outputs=128, holes=False)
    case.run(reference)
    case.check()
    case.indices[0, 7] = -1
    with pytest.raises(Mismatch, match="row 0"):
        case.check()
