"""Process-wide settings, under DeepGEMM's names. None of them causes a compile."""

from dataclasses import dataclass
from operator import index

from .environment import environment
from .gpus import MAX_SMS

MAX_ALIGNMENT = 1024


@dataclass(slots=True)
class State:
    num_sms: int = 0
    pdl: bool | None = None  # None until a program or a plugin has chosen
    compile_only: bool = False
    alignment: int = 128
    tc_util: int = 100


state = State()


def _whole_number(call: str, value: int, allowed: range) -> int:
    if not hasattr(value, "__index__") or index(value) not in allowed:
        step = f" in steps of {allowed.step}" if allowed.step > 1 else ""
        raise ValueError(f"{call}: got {value!r}, but takes a whole number from {allowed[0]} to {allowed[-1]}{step}.")
    return index(value)


def set_num_sms(new_num_sms: int) -> None:
    """Leaves the other SMs to other work. 0 lifts the cap."""
    state.num_sms = _whole_number("set_num_sms", new_num_sms, range(MAX_SMS + 1))


def get_pdl() -> bool:
    """Whether kernels may start while the one before them ends. SM12X_GEMM_PDL wins over set_pdl."""
    forced = environment().pdl
    return bool(state.pdl) if forced is None else forced


def set_pdl(enabled: bool) -> None:
    """Lets each kernel start while the one before it ends. It still waits for that one before it touches a tensor."""
    state.pdl = bool(enabled)


def prefer_pdl() -> None:
    """Turns PDL on for an engine's plugin, unless the program has turned it off."""
    state.pdl = state.pdl is not False


def get_compile_mode() -> int:
    """The mode that set_compile_mode set: 0 or 1."""
    return int(state.compile_only)


def set_compile_mode(mode: int) -> None:
    """In mode 1, calls check their arguments and build their kernels, and launch nothing."""
    state.compile_only = bool(_whole_number("set_compile_mode", mode, range(2)))


def get_mk_alignment_for_contiguous_layout() -> int:
    """In the contiguous layouts, each expert's rows start at a multiple of this."""
    return state.alignment


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """Sets that multiple for later calls. Raises ValueError unless it is a multiple of 16, up to 1024."""
    state.alignment = _whole_number("set_mk_alignment_for_contiguous_layout", value, range(16, MAX_ALIGNMENT + 1, 16))


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment that wastes least. `expected_m` is for one expert, or for all if `num_groups` is given."""
    if expected_m is None:
        return 128
    rows = expected_m / max(1, num_groups or 1)
    return 32 if rows <= 16 else 64 if rows <= 64 else 128


# DeepGEMM's tuning hints. They never change a result, and nothing here needs them.


def get_tc_util() -> int:
    """The percentage that set_tc_util stored."""
    return state.tc_util


def set_tc_util(percent: int) -> None:
    """Stores a percentage from 0 to 100, which no kernel uses. 0 means 100."""
    state.tc_util = _whole_number("set_tc_util", percent, range(101)) or 100


def set_ignore_compile_dims(ignore: bool) -> None:
    """A hint that has no effect."""


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """A hint that has no effect."""
