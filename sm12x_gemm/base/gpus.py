"""What planning knows about a GPU: its profile."""

import re
from dataclasses import dataclass, field, replace

MAX_CLUSTER = 8  # the most blocks that CUDA promises a cluster on any GPU


class UnsupportedGpuError(RuntimeError):
    """The library has no kernels for this GPU."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """A card's profile: the figures that its plans are chosen by."""

    name: str
    arch: str
    sms: int
    smem_bytes: int  # the most that one block can have
    l2_mb: int
    read_gb_s: float  # attainable, not the datasheet's
    fp8_tflops: float  # likewise
    bf16_share: float = 0.53  # of that rate, in 16 bits. GeForce cards halve their 16-bit MMA once more
    fitted_costs: tuple[tuple[str, float], ...] = field(default=(), repr=False)  # calibrated constants, by name
    max_cluster: int = MAX_CLUSTER  # the most blocks that a plan's cluster may have
    emulated_on: str | None = None  # the name of the card that runs these plans, if it is another
    before_calibration: "Gpu | None" = field(default=None, repr=False)  # set where the figures are the user's own

    @property
    def bf16_tflops(self) -> float:
        return self.fp8_tflops * self.bf16_share

    def block_smem_bytes(self, blocks: int) -> int:
        """The most shared memory with which so many blocks fit an SM. CUDA keeps 1 KB for each."""
        return (self.smem_bytes + 1024) // blocks - 1024

    @property
    def is_calibrated(self) -> bool:
        return self.before_calibration is not None

    @property
    def uncalibrated(self) -> "Gpu":
        return replace(self.before_calibration, max_cluster=self.max_cluster) if self.before_calibration else self

    @property
    def stored_name(self) -> str:
        """The name of this profile in files. Times taken under emulation must never pass for the emulated card's."""
        return f"{self.name} on {self.emulated_on}" if self.emulated_on else self.name

    @property
    def names_in_tuning_files(self) -> tuple[str, ...]:
        """The names whose choices serve this card, in order of precedence. The last is its ARCH:SMS."""
        return tuple(dict.fromkeys((self.stored_name, self.name, self.name_by_size)))

    def run_on(self, card: "Gpu") -> "Gpu":
        """This profile, as `card` emulates it."""
        return self if self.name == card.name else replace(self, emulated_on=card.name)

    @property
    def name_by_size(self) -> str:
        """The card's ARCH:SMS, as in sm_120:48."""
        return f"{self.arch.removesuffix('a')}:{self.sms}"

    @property
    def is_sm12x(self) -> bool:
        return self.arch.startswith("sm_12")

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"


_PRO_6000 = Gpu("rtx-pro-6000", "sm_120a", 188, 101376, 128, 1500, 750)
_RTX_5090 = Gpu("rtx-5090", "sm_120a", 170, 101376, 96, 1600, 660, bf16_share=0.35)
# Each of these stands for every card with its architecture and number of SMs.
_FLAGSHIPS = (
    _PRO_6000,
    _RTX_5090,
    Gpu("gb10", "sm_121a", 48, 101376, 24, 250, 190),
    Gpu("h100", "sm_90a", 132, 232448, 50, 3114, 1450),
    Gpu("h20", "sm_90a", 78, 232448, 60, 3600, 280),
    # The rate of mma.sync, which is all that the kernels use on SM100.
    Gpu("b200", "sm_100a", 148, 232448, 126, 7000, 450, bf16_share=1.2),
)


def _from_datasheet(name: str, sms: int, l2_mb: int, peak_gb_s: int, boost_mhz: int) -> Gpu:
    """A card that is taken to attain the same shares of its datasheet as the largest of its series does."""
    largest, its_boost_mhz = (_PRO_6000, 2617) if "pro" in name else (_RTX_5090, 2410)
    its_peak_gb_s = 1792
    read_gb_s = round(largest.read_gb_s * peak_gb_s / its_peak_gb_s)
    tflops = round(largest.fp8_tflops * sms * boost_mhz / (largest.sms * its_boost_mhz))
    return replace(largest, name=name, sms=sms, l2_mb=l2_mb, read_gb_s=read_gb_s, fp8_tflops=tflops)


# Cards with as many SMs differ in their memory, so these are told by the device's name.
_SMALLER_CARDS = (
    _from_datasheet("rtx-5080", 84, 64, 960, 2617),
    _from_datasheet("rtx-5070-ti", 70, 48, 896, 2452),
    _from_datasheet("rtx-5070", 48, 48, 672, 2512),
    _from_datasheet("rtx-5060-ti", 36, 32, 448, 2572),
    _from_datasheet("rtx-5060", 30, 32, 448, 2497),
    _from_datasheet("rtx-pro-5000", 110, 96, 1344, 2377),
    _from_datasheet("rtx-pro-4500", 82, 64, 896, 2617),
    _from_datasheet("rtx-pro-4000", 70, 48, 672, 2617),
    _from_datasheet("rtx-pro-4000-sff", 70, 48, 432, 1337),
)
GPUS = {gpu.name: gpu for gpu in (*_FLAGSHIPS, *_SMALLER_CARDS)}
SM12X_NAMES = tuple(gpu.name for gpu in _FLAGSHIPS if gpu.is_sm12x)  # one for each kind of SM12x card
MAX_SMS = 1024

# Other cards' names, less the words below, and the ARCH:SMS or the profile that each stands for.
_OTHER_NAMES = {
    **dict.fromkeys(("dgxspark", "spark"), "gb10"),
    **dict.fromkeys(("h200", "gh200", "h800"), "h100"),
    **dict.fromkeys(("h100pcie", "h800pcie"), "sm90:114"),
    **dict.fromkeys(("5090d", "5090dv2"), "5090"),
    **{
        name: f"sm120:{sms}"
        for name, sms in (
            *(("pro2000", 34), ("5050", 20)),
            *(("5090laptop", 82), ("5080laptop", 60), ("5070tilaptop", 46), ("5070laptop", 36), ("5060laptop", 26)),
        )
    },
}
# What nvidia-smi adds to a name without changing the architecture or the number of SMs.
_IDLE_WORDS = re.compile(
    r"nvidia|geforce|rtx|blackwell|workstation|server|edition|max.?q|gpu|sxm\d?|nvl|hbm\de?|\b(\d+gb?|3e)\b"
)


def gpu_for(capability: tuple[int, int], sms: int, device_name: str = "") -> Gpu:
    """The profile of a card. A card that has none goes by ARCH:SMS, and has the figures of a card with as many SMs.

    Failing that, it has those of the nearest flagship, scaled by SM count.
    """
    arch = "sm_{}{}".format(*capability)
    relatives = [gpu for gpu in _FLAGSHIPS if gpu.arch == f"{arch}a"]
    if not relatives:
        raise UnsupportedGpuError(
            f"compute capability {capability[0]}.{capability[1]} is not supported. Supported: 12.0 (RTX PRO 6000, "
            "RTX 50 series), 12.1 (GB10), 9.0 (H100, H200, H20) and 10.0 (B200)."
        )
    near = min(relatives, key=lambda gpu: abs(gpu.sms - sms))
    if near.sms == sms:
        return near
    if alike := [gpu for gpu in _SMALLER_CARDS if (gpu.arch, gpu.sms) == (near.arch, sms)]:
        named = (gpu for gpu in alike if _essence(gpu.name) == _essence(device_name))
        return next(named, replace(alike[0], name=f"{arch}:{sms}"))
    share = sms / near.sms
    return replace(
        near,
        name=f"{arch}:{sms}",
        sms=sms,
        l2_mb=max(1, round(near.l2_mb * share)),
        read_gb_s=near.read_gb_s * share,
        fp8_tflops=near.fp8_tflops * share,
    )


def _essence(name: str) -> str:
    return re.sub(r"[\s-]+", "", _IDLE_WORDS.sub("", name.lower().replace("_", "-")))


def gpu_named(text: str) -> Gpu:
    """A profile by its own name, by the card's as nvidia-smi prints it, or by ARCH:SMS as in sm_120:48."""
    name = _essence(text)
    name = _OTHER_NAMES.get(name, name)
    for gpu in GPUS.values():
        if _essence(gpu.name) == name:
            return gpu
    if (match := re.fullmatch(r"sm(9|10|12)(\d)a?:(\d{1,4})", name)) and 1 <= int(match[3]) <= MAX_SMS:
        return gpu_for((int(match[1]), int(match[2])), int(match[3]))
    raise ValueError(
        f"unknown GPU {text!r}. Give one of {', '.join(GPUS)}, h200, such a card's name as nvidia-smi prints it, or "
        f"an architecture and its number of SMs (1 to {MAX_SMS}), as in sm_120:48."
    )


def gpus_named(text: str) -> list[Gpu]:
    """Every profile that a card of this name may get. ARCH:SMS also stands for the named cards of that size."""
    gpu = gpu_named(text)
    return [gpu, *(card for card in _SMALLER_CARDS if card.name_by_size == gpu.name)]
