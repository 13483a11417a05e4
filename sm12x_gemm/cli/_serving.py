"""MODEL and `vllm serve`'s flags, for the commands that hand both to vLLM."""

import argparse
import importlib.util
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..prewarm import config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every argument that the command does not know is left in `args.vllm_flags`, as it was typed."""
    parser.add_argument("model", metavar="MODEL", help="a model's folder, its config.json or a Hugging Face id")
    parser.set_defaults(vllm_flags=[])
    parser.allow_abbrev = False  # a flag of vLLM's may be the start of one of the command's
    parser.epilog = "Any other flags are those of `vllm serve`, and follow MODEL."


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def require_vllm(command: str) -> None:
    if not has_vllm():
        raise ValueError(
            f"{command} builds the model with vLLM, which this Python cannot find. Run it in the environment that "
            "serves, or `pip install vllm`."
        )


@contextmanager
def model_for_vllm(model: str) -> Iterator[str]:
    """What `vllm serve` takes for MODEL: a folder or an id. A lone configuration is copied to a temporary folder."""
    path = config.locate(model)
    fields = config.read(path).fields
    if config.is_hub_id(model):
        yield model
    elif path.name == "config.json" and ("auto_map" not in fields or any(path.parent.glob("*.py"))):
        yield str(path.parent.absolute())
    else:
        with TemporaryDirectory(prefix="sm12x-gemm-") as folder:
            # The classes that "auto_map" names are in files that did not come with the configuration.
            Path(folder, "config.json").write_text(json.dumps({k: v for k, v in fields.items() if k != "auto_map"}))
            if beside := config.quantisation_file(path):
                Path(folder, config.QUANTISATION_FILE).write_text(json.dumps(config.read(beside).fields))
            yield folder
