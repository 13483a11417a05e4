"""The name `deep_gemm`. Its package lies off sys.path until asked for, so it never replaces DeepGEMM's files."""

import importlib
import sys
from pathlib import Path

FOLDER = str(Path(__file__).absolute().parent / "path")


def install() -> None:
    """Makes `import deep_gemm` give this library from now on, here and in what multiprocessing starts from here."""
    sys.path[:] = [FOLDER, *(entry for entry in sys.path if entry != FOLDER)]
    if not (getattr(sys.modules.get("deep_gemm"), "__file__", None) or "").startswith(FOLDER):
        for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
            del sys.modules[name]
    importlib.import_module("deep_gemm")
