"""The figures that `sm12x-gemm calibrate` measured on a card, and the file that holds them.

They only change how the library's own plans are ranked: nothing in the file reaches a kernel's source.
"""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..base.gpus import Gpu
from . import costs, stored
from .results_file import ResultsFile

# These limits lie far beyond any card, yet no estimate overflows and no launch argument leaves its type within them.
LIMITS = {"l2_mb": (1, 4096), "read_gb_s": (1, 100_000), "fp8_tflops": (0.1, 100_000)}
MAX_COST_FACTOR = 100  # a constant lies within this factor of its default


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())


@dataclass(frozen=True, slots=True)
class Calibration:
    gpu: str  # the stored name of the profile that it replaces
    device: str  # the driver's name for the timed card, since an H100 and an H200 share a profile but not their speed
    l2_mb: int
    read_gb_s: float
    fp8_tflops: float
    costs: dict[str, float]  # the constants of the operations' cost models. One that is left out keeps its default

    @staticmethod
    def of(gpu: Gpu, device: str) -> "Calibration":
        return Calibration(gpu.stored_name, device, gpu.l2_mb, gpu.read_gb_s, gpu.fp8_tflops, costs.all_in_force(gpu))

    @property
    def key(self) -> tuple[str, str]:
        return self.subject, _plain(self.device)

    @property
    def subject(self) -> str:
        return _plain(self.gpu)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def applied_to(self, gpu: Gpu) -> Gpu:
        figures = {name: getattr(self, name) for name in LIMITS}
        return replace(costs.changed(gpu, self.costs), **figures, before_calibration=gpu)


def _number(record: dict[str, Any], name: str, low: float, high: float) -> float:
    value = record[name]
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError(f"{name} is {stored.show(value)}, but must be a number from {low:g} to {high:g}")
    return float(value)


def _costs_from_json(table: dict[str, Any]) -> dict[str, float]:
    defaults, constants = costs.all_defaults(), {}
    for name in table:
        if name in defaults:
            constants[name] = _number(table, name, defaults[name] / MAX_COST_FACTOR, defaults[name] * MAX_COST_FACTOR)
        elif name in costs.all_retired():
            constants[name] = _number(table, name, 0, stored.MAX_SIZE)  # an older release may share the file
        else:
            raise ValueError(f"costs has the unknown field {stored.show(name)}. It takes: {', '.join(defaults)}")
    return constants


def _from_json(entry: object) -> Calibration:
    names = [field.name for field in fields(Calibration)]
    if not isinstance(entry, dict) or entry.keys() != set(names):
        came = f"has the fields {stored.show(list(entry))}" if isinstance(entry, dict) else f"is {stored.show(entry)}"
        raise ValueError(f"it {came}, but must be an object with exactly these: {', '.join(names)}")
    for name, kind, needed in (("gpu", str, "a name"), ("device", str, "a name"), ("costs", dict, "an object")):
        if not isinstance(entry[name], kind):
            raise ValueError(f"{name} is {stored.show(entry[name])}, but must be {needed}")
    constants = _costs_from_json(entry["costs"])
    l2_mb, read_gb_s, fp8_tflops = (_number(entry, name, *limits) for name, limits in LIMITS.items())
    return Calibration(entry["gpu"], entry["device"], round(l2_mb), read_gb_s, fp8_tflops, constants)


FILE = ResultsFile("calibration", "card", "uncalibrated", _from_json, most_entries=256)


def _calibrations_of(gpu: Gpu) -> list[Calibration]:
    return FILE.in_force().get(_plain(gpu.stored_name), [])


def applied(gpu: Gpu, device: str) -> Gpu:
    """The profile with the figures that were measured for it on a device of this name, if there are any."""
    return next((card.applied_to(gpu) for card in _calibrations_of(gpu) if _plain(card.device) == _plain(device)), gpu)


def all_applied(gpu: Gpu) -> list[Gpu]:
    """Every calibrated profile that `applied` can return for `gpu`, whatever the device's name."""
    return [card.applied_to(gpu) for card in _calibrations_of(gpu)]
