"""What the attention calls take, and what they refuse."""

import pytest
import torch
from calls import padded, shifted

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.testing import Mismatch, same_bits
from sm12x_gemm.testing.checker import is_poison


@pytest.fixture
def case(device):
    return testing.attention(2, 13, 40, device, sink=True, lengths=[40, 9], extra_width=8, extra_lengths=[8, 2])


def by_keyword(case):
    positional, keywords = case.arguments()
    names = ("q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata")
    return dict(zip(names, positional, strict=True)) | keywords


def with_width(cache, width):
    return cache.new_zeros((*cache.shape[:3], width))


REFUSED = [
    ("indices", lambda x: None, NotImplementedError, "indices is None.*Dense attention"),
    ("causal", lambda x: True, NotImplementedError, "causal is True"),
    ("descale_k", lambda x: 1.0, NotImplementedError, "descale_k is 1.0"),
    ("heads_per_group", lambda x: 16, NotImplementedError, "heads_per_group is 16"),
    ("kv_format", lambda x: "V41_FP4", NotImplementedError, "kv_format is 'V41_FP4'"),
    ("kv_format", lambda x: "V32_NO_ROPE", ValueError, "kv_format is 'V32_NO_ROPE', but must be .V32. for the 656"),
    ("k_cache", lambda x: with_width(x, 528), NotImplementedError, 'kv_format must be "V32_NO_ROPE" or "V41"'),
    *[("k_cache", lambda x, n=n: with_width(x, n), NotImplementedError, f"k_cache has {n} bytes") for n in (288, 352)],
    ("k_cache", lambda x: with_width(x, 584), ValueError, "q has 576 dimensions, but must have 512"),
    ("k_cache", lambda x: x[:, :, 0], ValueError, "k_cache has shape.*4 dimensions"),
    ("k_cache", lambda x: x.expand(-1, -1, 2, -1), ValueError, "k_cache has shape.*one key head"),
    ("k_cache", shifted, ValueError, "k_cache has strides.*aligned to 8 bytes"),
    ("k_cache", lambda x: None, TypeError, "k_cache is a NoneType"),
    ("k_cache", lambda x: x[:1].expand(2**25 + 1, -1, -1, -1), ValueError, "slots in k_cache is 2147483712"),
    ("is_fp8_kvcache", lambda x: False, ValueError, "is_fp8_kvcache is False"),
    ("head_dim_v", lambda x: 576, ValueError, "head_dim_v is 576, but must be 512"),
    ("softmax_scale", lambda x: float("nan"), ValueError, "softmax_scale is nan"),
    ("softmax_scale", lambda x: torch.ones(()), TypeError, "softmax_scale is a Tensor"),
    ("q", lambda x: x.half(), TypeError, "q is torch.float16"),
    ("q", lambda x: x[..., :128], ValueError, "q has shape.*512 or 576"),
    ("q", lambda x: x.repeat(1, 1, 10, 1), ValueError, "q has shape.*1 to 128 heads"),
    ("q", shifted, ValueError, "q has strides.*16 bytes"),
    ("indices", lambda x: x.long(), TypeError, "indices is torch.int64"),
    ("indices", lambda x: x[:1], ValueError, r"indices has shape \(1, 1, 40\)"),
    ("indices", lambda x: x[..., ::2], ValueError, "indices has strides"),
    ("indices", lambda x: x.to("meta"), ValueError, "indices is on meta"),
    ("topk_length", lambda x: x[:1], ValueError, r"topk_length has shape \(1,\)"),
    ("attn_sink", lambda x: x[:8], ValueError, r"attn_sink has shape \(8,\)"),
    ("attn_sink", lambda x: x.bfloat16(), TypeError, "attn_sink is torch.bfloat16"),
    ("extra_k_cache", lambda x: None, ValueError, "extra_k_cache is None, but must be given"),
    ("extra_indices_in_kvcache", lambda x: None, ValueError, "extra_indices_in_kvcache is None"),
    ("extra_k_cache", lambda x: with_width(x, 576).bfloat16(), ValueError, "extra_k_cache has the bf16 layout"),
    ("out", lambda x: x[:, :, :8], ValueError, "out has shape"),
    ("out", lambda x: x[:1].expand(2, -1, -1, -1), ValueError, "out has strides"),
]


def test_refusals(case, launches):
    for name, change, error, pattern in REFUSED:
        keywords = by_keyword(case)
        with pytest.raises(error, match=f"flash_mla_with_kvcache: .*{pattern}"):
            sm12x_gemm.flash_mla_with_kvcache(**keywords | {name: change(keywords.get(name))})
    with pytest.raises(ValueError, match="out overlaps q"):
        sm12x_gemm.flash_mla_with_kvcache(**by_keyword(case) | {"out": case.q[..., :512]})
    assert not launches and is_poison(case.output.storage).all()


def test_v4_pages_must_be_whole(device):
    case = testing.attention(2, 13, 40, device, "v4")
    case.keys[0].cache = padded(case.keys[0].cache, 1, 8)
    with pytest.raises(ValueError, match="each page must be contiguous"):
        case.run()


def test_refusals_of_plain_keys(device):
    (q, kv, indices, scale), _ = testing.unpaged_attention(2, 13, 40, device).arguments()
    for arguments, pattern in (
        ((q, kv.to(FP8), indices, scale), "kv is torch.float8_e4m3fn"),
        ((q, kv[..., :512], indices, scale), "kv has shape"),
        ((q, kv, indices[:, 0], scale), "indices has shape"),
        ((q, kv, indices, None), "sm_scale is a NoneType"),
        ((q, kv, indices, scale, 576), "d_v is 576"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"flash_mla_sparse_fwd: {pattern}"):
            sm12x_gemm.flash_mla_sparse_fwd(*arguments)


def test_the_forms_that_clients_send(case):
    out, lse = case.run()
    schedule, splits = sm12x_gemm.get_mla_metadata(cache_seqlens=case.keys[0].lengths, topk=40)
    dummy = torch.empty((2, 0), dtype=torch.int32, device=out.device)
    for changes in (
        {"tile_scheduler_metadata": schedule, "num_splits": splits, "softmax_scale": None},
        {"tile_scheduler_metadata": dummy, "num_splits": dummy, "block_table": dummy, "cache_seqlens": dummy},
        {"descale_q": None, "descale_k": None, "kv_format": "V32", "use_legacy": True, "heads_per_group": 0},
        {"k_cache": case.keys[0].cache.view(FP8), "extra_k_cache": case.keys[1].cache.view(torch.int8)},
    ):
        result = sm12x_gemm.flash_mla_with_kvcache(**by_keyword(case) | {"out": None} | changes)
        assert same_bits(result[0], out) and same_bits(result[1], lse)


def test_the_check_passes_the_reference_and_catches_one_lost_key(case):
    case.run(reference)
    case.check()
    case.keys[0].lengths[0] = int((case.keys[0].indices[0, 0] > 0).nonzero()[-2])
    with pytest.raises(Mismatch, match="row 0"):
        case.check()
