"""The name `deep_gemm`. Its package lies off sys.path until asked for, so it never replaces DeepGEMM's files."""

import importlib
import os
import sys
from pathlib import Path

from ..base.environment import environment
from ..ops.gemm.calls import CALLS_THAT_LEAVE_PADDING

FOLDER = str(Path(__file__).absolute().parent / "path")
# `sm12x-gemm run` sets this when it, and not the user, has set SM12X_GEMM_TAKEOVER.
IMPLIED = "_SM12X_GEMM_TAKEOVER_IMPLIED"


def user_asked_for_takeover() -> bool:
    return bool(environment().takeover) and IMPLIED not in os.environ


def is_imported() -> bool:
    return (getattr(sys.modules.get("deep_gemm"), "__file__", None) or "").startswith(FOLDER)


def leave_padding() -> None:
    """For an engine, which never reads padding rows: deep_gemm's contiguous calls no longer zero them by default."""
    if is_imported():
        vars(sys.modules["deep_gemm"]).update(CALLS_THAT_LEAVE_PADDING)


def install() -> None:
    """Makes `import deep_gemm` give this library from now on, here and in what multiprocessing starts from here."""
    sys.path[:] = [FOLDER, *(entry for entry in sys.path if entry != FOLDER)]
    if not is_imported():
        for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
            del sys.modules[name]
    importlib.import_module("deep_gemm")
