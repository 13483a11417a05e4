"""What the plugin does with a release of SGLang on a GPU. `sm12x-gemm info` asks too, so this imports no SGLang."""

from ...base.environment import environment

RELEASE = "1.0"


def why_not_this_gpu(capability: tuple[int, int]) -> str | None:
    if capability[0] not in (9, 12):
        return "the parts are for SM12x and Hopper"
    return None if capability[0] == 12 or environment().takeover else "on Hopper the parts need SM12X_GEMM_TAKEOVER=1"


def why_not_this_release(version: str) -> str | None:
    is_known = version.startswith(f"{RELEASE}.")
    return None if is_known else f"the parts are written for SGLang {RELEASE}, and this is {version}"
