"""Which memory a launch may use: the storages of the live tensors that its parameters point into."""

import struct
import weakref

import torch

_storages = weakref.WeakValueDictionary()
_data_ptr = torch.Tensor.data_ptr


def noting_data_ptr(tensor):
    """Stands in for Tensor.data_ptr, through which every address reaches a kernel."""
    address = _data_ptr(tensor)
    if address:
        storage = tensor.untyped_storage()
        _storages[storage.data_ptr()] = storage
    return address


def storages_in(params):
    words = struct.unpack_from(f"{len(params) // 8}Q", params)
    extents = {(storage.data_ptr(), storage.nbytes()) for storage in list(_storages.values())}
    return [(start, size) for start, size in extents if any(start <= word <= start + size for word in words)]
