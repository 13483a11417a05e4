"""Each integer layout, packed here one code at a time, gives back the codes, scales and zero points."""

import pytest
import torch

from sm12x_gemm.weights import layouts

N, K, GROUPS = 24, 64, 2


def packed(codes, bits, dim, places=None):
    """int32 words along `dim`. Neighbour j goes to place j of its word, or to `places[j]`."""
    each = 32 // bits
    runs = codes.long().movedim(dim, -1).unflatten(-1, (-1, each))
    words = sum(runs[..., j] << bits * place for j, place in enumerate(places or range(each)))
    return words.to(torch.int32).movedim(-1, dim).contiguous()


def stored(layout, bits, codes, scales, zeros):
    if layout.order == "rows":
        return packed(codes, bits, -1), scales.clone(), packed(zeros, bits, -2)
    if layout.order == "gptq":
        return packed(codes.mT, bits, -2), scales.mT.contiguous()
    places = (0, 4, 1, 5, 2, 6, 3, 7)
    return packed(codes.mT, bits, -1, places), scales.mT.contiguous(), packed(zeros.mT, bits, -1, places)


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize(
    "layout",
    [layouts.AWQ, *map(layouts.gptq, (4, 8)), *(layouts.packed_integers(bits, True) for bits in (4, 8))],
    ids=lambda layout: layout.name,
)
def test_integers_come_back_in_the_checkpoints_own_memory(layout, experts, monkeypatch):
    monkeypatch.setattr(layouts, "STEP_BYTES", N * K)
    monkeypatch.setattr(layouts, "Weight", lambda format, values, scales, zeros, global_scale: (values, scales, zeros))
    bits = int(layout.format[3:])
    codes, zeros = (torch.randint(1 << bits, (*experts, N, each), dtype=torch.uint8) for each in (K, GROUPS))
    scales = torch.randn(*experts, N, GROUPS).half()
    tensors = dict(zip(layout.names, stored(layout, bits, codes, scales, zeros), strict=True))
    layout.reorder(tensors)
    values, found_scales, found_zeros = layout.weight(tensors)
    assert torch.equal(values, codes[..., 0::2] | codes[..., 1::2] << 4 if bits == 4 else codes)
    assert torch.equal(found_scales, scales)
    assert torch.equal(found_zeros, zeros) if layout.zeros else found_zeros is None
    assert [values.data_ptr(), found_scales.data_ptr()] == [tensors[name].data_ptr() for name in layout.names[:2]]
