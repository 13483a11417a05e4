"""What the plugin does with a release of vLLM on a GPU. `sm12x-gemm info` asks too, so nothing here imports vLLM."""

import importlib.util
import logging
import re
from importlib import metadata

from ...base.environment import environment
from ...core import support

TESTED = ("0.35.0", "0.36.0")
FIRST_WITH_PARTS, FIRST_WITH_SM12X = (0, 35), (0, 24)
UPGRADE = "this vLLM sends nothing to DeepGEMM on SM12x. Upgrade vLLM to 0.24 or newer"


def is_tested(version: str) -> bool:
    """Only a release itself counts, with or without the label of the CUDA version that its wheel was built for."""
    return re.sub(r"\+cu\d+$", "", version) in TESTED


def entry_point(group: str) -> metadata.EntryPoint | None:
    """This library's plugin among an engine's `group`, if the engine will find it."""
    point = next((each for each in metadata.entry_points(group=group) if each.module.startswith("sm12x_gemm")), None)
    # An editable install keeps the entry points that its checkout had when it was installed.
    return point if point and importlib.util.find_spec(point.module) else None


def is_before(version: str, release: tuple[int, int]) -> bool:
    """A build from a checkout without tags calls itself "dev" or 0.1.devN, and may be of any age."""
    numbers = re.match(r"(\d+)\.(\d+)\.\d", version)
    return numbers is not None and (0, 0) < (int(numbers[1]), int(numbers[2])) < release


def why_plugin_stays_out(capability: tuple[int, int] | None) -> tuple[int, str] | None:
    """The level of the line, and the reason. `capability` is None where there is no NVIDIA GPU."""
    asked = environment().takeover
    if asked is False:
        return logging.INFO, "SM12X_GEMM_TAKEOVER is 0"
    if capability is None:
        return logging.INFO, "vLLM sees no NVIDIA GPU"
    if not asked and capability[0] not in (9, 12):
        return logging.INFO, "on compute capability {}.{} it runs only with SM12X_GEMM_TAKEOVER=1".format(*capability)
    verdict = support.for_capability(capability)
    return None if verdict else (logging.WARNING, verdict.reason.rstrip("."))


def why_no_parts(version: str, capability: tuple[int, int]) -> str | None:
    if is_before(version, FIRST_WITH_PARTS):
        return f"the parts need vLLM 0.35 or newer, and this is {version}"
    return None if capability[0] == 12 or environment().takeover else "this GPU needs SM12X_GEMM_TAKEOVER=1"
