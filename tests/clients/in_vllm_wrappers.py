"""vllm.utils.deep_gemm and the weight loading, in each version's own call forms."""

import pytest
import torch
from vllm_host import HOPPER_ON_GPU, VERSION, as_quantised, checkpoint, dequantised, error, fp8_utils, gate

from sm12x_gemm import reference, testing

CARDS = {"0.24.0": ["12.0", HOPPER_ON_GPU], "0.36.0": ["12.0", "12.1", HOPPER_ON_GPU]}
pytestmark = pytest.mark.parametrize("card", CARDS[VERSION])
N, K = 192, 256


def product(weight, scales, device, activations=as_quantised):
    """The relative error of vLLM's loading and GEMM, against the checkpoint's values."""
    x = torch.randn(5, K, generator=torch.Generator().manual_seed(1)).bfloat16().to(device)
    exact = activations(x) @ dequantised(weight, scales, (128, 128)).T
    e8m0 = gate.is_deep_gemm_e8m0_used()
    loaded = fp8_utils.deepgemm_post_process_fp8_weight_block(weight.clone(), scales.clone(), (128, 128), e8m0)
    d = x.new_empty((5, N))
    gate.fp8_gemm_nt(reference.per_token_cast_to_fp8(x, True), loaded, d)
    return error(d, exact), loaded


def test_weights_stay_as_stored(serve, card, launches):
    device = serve(card)
    stored = checkpoint(N, K, device)
    relative, loaded = product(*stored, device)
    assert all(map(testing.same_bits, stored, loaded))
    assert relative < 4e-3 and len(launches) == 1


@pytest.mark.parametrize(
    ("requantise", "activations", "documented"),
    [(True, as_quantised, 2.6e-2), (True, torch.Tensor.double, 3.7e-2), (False, torch.Tensor.double, 2.7e-2)],
    ids=["requantised", "requantised, in all", "as stored, in all"],
)
def test_what_requantising_costs(serve, card, requantise, activations, documented, record_property):
    device = serve(card, **{"VLLM_USE_DEEP_GEMM_E8M0": "1"} if requantise else {})
    with torch.compiler.set_stance("force_eager"):
        relative = product(*checkpoint(N, K, device), device, activations)[0]
    record_property("error", relative)
    assert relative == pytest.approx(documented, rel=0.15)


def test_ue8m0_checkpoint(serve, card):
    device = serve(card)
    weight, scales = checkpoint(N, K, device, ue8m0=True)
    relative, (_, loaded) = product(weight, scales.to(torch.float8_e8m0fnu), device)
    assert relative < 4e-3
    assert loaded.dtype == torch.float32


def test_contiguous(serve, card, launches):
    case = testing.contiguous([3, 0, 9], N, K, serve(card))
    gate.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, *case.after)
    case.check(*launches)


def test_masked(serve, card, launches):
    case = testing.masked([3, 0, 9], 16, N, K, serve(card))
    gate.fp8_m_grouped_gemm_nt_masked(case.a, case.b, case.d, *case.after)
    case.check(*launches)


def test_einsum(serve, card, launches):
    case = testing.einsum(3, 2, 128, K, serve(card))
    case.run(gate)
    case.check(*launches)


def test_prenorm(serve, card, launches):
    case = testing.prenorm(5, 24, K, serve(card), splits=2)
    case.run(gate)
    case.check(*launches)


def test_ragged_logits(serve, card, launches):
    case = testing.ragged([0, 7, 40], [30, 70, 40], 80, serve(card))
    rest = (case.weights, *case.after)
    if VERSION == "0.24.0":
        case.options = {"clean_logits": False}
        case.result = gate.fp8_fp4_mqa_logits(case.q, case.kv, *rest, clean_logits=False)
    else:
        case.options = {"max_seqlen_k": 63}
        case.result = gate.fp8_fp4_mqa_logits(case.q, case.kv, *rest, 63)
    case.check(*launches)


def test_paged_logits(serve, card, launches):
    case = testing.paged([300, 2, 65], serve(card), next_n=2, width=320, library=gate)
    case.options = {"clean_logits": False} if VERSION == "0.24.0" else {}
    case.run(gate)
    assert [plan.kernel for plan in launches] == ["schedule", "logits"]
    case.check(launches[-1])
