"""What a taken layer does once SGLang has loaded it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...weights.layouts import Layout


def keep(layer: Any, tensors: Mapping[str, Tensor]) -> None:
    """Puts what is derived from a checkpoint's tensors on the layer, and after a reload where CUDA graphs have it."""
    for name, tensor in tensors.items():
        if hasattr(layer, name):
            getattr(layer, name).copy_(tensor)
        else:
            layer.register_buffer(name, tensor, persistent=False)


def finish(layer: Any, layout: Layout, step: Callable[[], None]) -> None:
    """SGLang ends any update of weights on every layer, and a layout that is reordered must be so only once.

    Its own kernels for such layouts cannot take an update either. By this attribute it refuses one before it writes.
    """
    if layout.order == "rows":
        step()
    elif getattr(layer, "_derived_weight_cache_error", None) is None:
        step()
        layer._derived_weight_cache_error = f"{layout.name} weights cannot be updated in place. Restart the server."
