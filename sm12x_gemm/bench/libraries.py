"""The libraries that are timed: this one, and DeepGEMM as its peer."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True, slots=True)
class Library:
    """A module with DeepGEMM's interface. It holds only names, so it can be sent to a worker process."""

    name: str
    module_name: str

    @property
    def module(self) -> ModuleType:
        return _real_deep_gemm() if self == DEEP_GEMM else importlib.import_module(self.module_name)

    @property
    def pdl_modes(self) -> tuple[bool, ...]:
        return (False,) if self == CUBLASLT else (False, True)

    @contextmanager
    def settings(self, pdl: bool, alignment: int) -> Iterator[None]:
        if self == CUBLASLT:
            yield
            return
        module = self.module
        old_pdl, old_alignment = module.get_pdl(), module.get_mk_alignment_for_contiguous_layout()
        module.set_pdl(pdl)
        module.set_mk_alignment_for_contiguous_layout(alignment)
        try:
            yield
        finally:
            module.set_pdl(old_pdl)
            module.set_mk_alignment_for_contiguous_layout(old_alignment)


OURS = Library("sm12x_gemm", "sm12x_gemm")
DEEP_GEMM = Library("DeepGEMM", "deep_gemm")
CUBLASLT = Library("cuBLASLt", "torch")  # runs gemm.PerTensor and torch's linear only


def _real_deep_gemm() -> ModuleType:
    """The installed one, or else the copy that vLLM bundles."""
    reasons = []
    for name in (DEEP_GEMM.module_name, "vllm.third_party.deep_gemm"):
        try:
            module = importlib.import_module(name)
            if not module.fp8_gemm_nt.__module__.startswith("sm12x_gemm"):
                return module
            reasons.append(f"{name} is this library's drop-in")
        except Exception as error:  # a binary built for another torch fails in many ways
            reasons.append(f"{name} cannot be imported: {error}")
    raise ImportError("; ".join(reasons))


def why_no_deep_gemm() -> str | None:
    """None if the real DeepGEMM can be used."""
    try:
        _real_deep_gemm()
    except ImportError as error:
        return str(error)
    return None
