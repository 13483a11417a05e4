"""Tensor maps: their reuse at another address, and what only Blackwell cards reach."""

import ctypes

import pytest
import torch

from sm12x_gemm.core import runtime
from sm12x_gemm.jit import driver


@pytest.mark.parametrize(
    ("capability", "sizes", "strides", "cleared"),
    [
        ((12, 0), (1023, 1), (128, 16), True),
        ((12, 1), (1, 1), (128, 16), True),
        ((10, 0), (1, 1), (128, 16), True),
        ((12, 0), (1024, 1), (128, 16), False),
        ((12, 0), (512, 2), (256, 128), False),  # dense, with its outer dimensions swapped
        ((12, 0), (2, 1), (1 << 20, 16), True),  # a long span with little in it
        ((12, 0), (64, 4096), (128, 64 * 132), True),  # pages with scales between their keys
        ((12, 0), (1024, 2), (128, 128), True),
        ((9, 0), (1, 1), (128, 16), False),
    ],
)
def test_bit_85_stays_on_blackwell_only_for_128_dense_kb(monkeypatch, capability, sizes, strides, cleared):
    def set_every_bit(result, *description):
        assert ctypes.cast(result, ctypes.c_void_p).value % 64 == 0
        ctypes.memset(result, 0xFF, 128)
        return 0

    monkeypatch.setattr(driver, "_encoder", lambda: set_every_bit)
    device = object.__new__(driver.Device)
    device.capability, device._context = capability, 100
    monkeypatch.setattr(driver.cu, "cuCtxGetCurrent", lambda: (0, 100))
    encoded = device.tensor_map(driver.TensorMapShape(1, (128, *sizes), strides, (128, 8, 1), 128))(4096)
    assert int.from_bytes(encoded, "little") == (1 << 1024) - 1 - (cleared << 85)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4096])
def test_a_map_at_another_address_is_what_the_driver_would_encode(rows):
    device = runtime.runtime_for(torch.device("cuda", 0)).device
    shape = driver.TensorMapShape(1, (256, rows, 1), (256, 16), (128, 8, 1), 128)
    kept, tensors = device.tensor_map(shape), [torch.empty(size, device="cuda") for size in (1 << 19, 1 << 26)]
    for address in (tensor.data_ptr() + offset for tensor in tensors for offset in (0, 16, 4224)):
        assert kept(address) == device.tensor_map(shape)(address)
