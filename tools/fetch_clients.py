"""Fetches the Python files of vLLM and SGLang into .clients/, for tests/clients. Nothing is installed.

python tools/fetch_clients.py
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(__file__).absolute().parents[1] / ".clients"
CLIENTS = ("vllm==0.36.0", "vllm==0.35.0", "vllm==0.24.0", "sglang==1.0.1")
# Only Python files are used, so the wheels for any one machine will do.
TAGS = ("--python-version=3.12", *(f"--platform=manylinux{tag}_x86_64" for tag in ("1", "_2_28", "_2_34")))
# What the tested modules import and cannot do without. tests/clients/stand_ins.py plays the rest.
DEPENDENCIES = (
    "transformers==5.17.0 triton==3.9.0 pydantic msgspec pyzmq cachetools cbor2 pybase64 psutil requests pillow einops "
    "cloudpickle py-cpuinfo prometheus_client aiohttp uvloop orjson loguru"
)
# These would each bring another copy of torch.
WITHOUT_THEIR_DEPENDENCIES = "compressed-tensors==0.20.1"


def pip(*arguments: object) -> None:
    # These wheels come to over a gigabyte, and are read once.
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--no-cache-dir", *map(str, arguments)], check=True)


def unpack_client(requirement: str, into: Path) -> None:
    pip("download", "--no-deps", "--only-binary=:all:", *TAGS, "--dest", into.parent, requirement)
    with zipfile.ZipFile(next(into.parent.glob("*.whl"))) as wheel:
        wheel.extractall(into, [name for name in wheel.namelist() if name.endswith((".py", ".dist-info/METADATA"))])


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for requirement in (*CLIENTS, "dependencies"):
        if (target := FOLDER / requirement.replace("==", "-")).exists():
            continue
        # A folder is either whole or absent.
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            files = Path(scratch, "files")
            if requirement in CLIENTS:
                unpack_client(requirement, files)
            else:
                pip("install", "--no-compile", "--target", files, *DEPENDENCIES.split())
                pip("install", "--no-compile", "--no-deps", "--target", files, *WITHOUT_THEIR_DEPENDENCIES.split())
            files.rename(target)


if __name__ == "__main__":
    main()
