"""Finding and reading a Hugging Face config.json."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import stored

MAX_SIZE = 1 << 20
QUANTISATION_FILE = "hf_quant_config.json"  # ModelOpt's, which may be all that names the format


class NotUnderstoodError(ValueError):
    def __init__(self, config: "Config", reason: str) -> None:
        super().__init__(
            f"{config.origin} describes a model that prewarm does not understand: {reason}. Run it where vLLM 0.35 "
            "or newer can build the model. Or serve it once with SM12X_GEMM_RECORD=FILE, then pass --manifest FILE."
        )


@dataclass(frozen=True, slots=True)
class Config:
    """The language model's fields. One that is null counts as absent."""

    origin: str
    fields: dict[str, Any]

    def __contains__(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def size(self, name: str, default: int | None = None) -> int:
        """A field that is a number. It may be 0 only if it is optional."""
        if name not in self:
            if default is None:
                raise NotUnderstoodError(self, f"it has no {name}")
            return default
        value, lowest = self.fields[name], int(default != 0)
        if type(value) not in (int, float) or not lowest <= value <= MAX_SIZE or value % 1:
            raise self._invalid(name, f"a whole number from {lowest} to {MAX_SIZE}")
        return int(value)

    def word(self, name: str, default: str = "") -> str:
        return self._typed(name, str, "a string").strip().lower() or default

    def items(self, name: str) -> list[Any]:
        return list(self._typed(name, list, "a list"))

    def section(self, name: str) -> "Config":
        return Config(self.origin, self._typed(name, dict, "an object"))

    def _typed(self, name: str, kind: type, described: str) -> Any:
        if name in self and not isinstance(self.fields[name], kind):
            raise self._invalid(name, described)
        return self.fields.get(name) or kind()

    def _invalid(self, name: str, allowed: str) -> ValueError:
        return ValueError(f"{self.origin}: {name} is {stored.show(self.fields[name])}, but must be {allowed}")


def _download(model: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise ValueError(
            f"{model}: no such file or folder. If it is a Hugging Face id, run `pip install huggingface_hub`."
        ) from None
    try:
        path = Path(hf_hub_download(model, "config.json"))
        with suppress(EntryNotFoundError):
            hf_hub_download(model, QUANTISATION_FILE)  # it lands beside the other
        return path
    except Exception as error:  # its errors have no common base, and differ between its versions
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model}: no such file or folder, and Hugging Face answered: {reason}") from None


def is_hub_id(model: str) -> bool:
    """Only what has the form OWNER/NAME, and is not on the disk, is asked of the hub."""
    path = Path(model)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and path.suffix.lower() != ".json" and not path.exists()


def locate(model: str) -> Path:
    """The configuration's file, for that file, the folder that holds it, or a Hugging Face id."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path / "config.json"
    return _download(model) if is_hub_id(model) else path


def read(path: Path) -> Config:
    return Config(str(path), stored.parse_object(stored.read_text(path), path))


def quantisation_file(path: Path) -> Path | None:
    """ModelOpt's file beside the configuration at `path`. Under its plain name it belongs to any config.json there."""
    names = [f"{path.stem}.{QUANTISATION_FILE}"]
    if path.name == "config.json" or not path.with_name("config.json").exists():
        names.append(QUANTISATION_FILE)
    return next(filter(Path.exists, map(path.with_name, names)), None)


def _quantisation(config: Config, path: Path) -> dict[str, Any]:
    """The fields that describe the weights' formats, from all the places where checkpoints keep them."""
    sections = [read(beside)] if (beside := quantisation_file(path)) else []
    sections += [config.section("compression_config"), config.section("quantization_config")]
    given = (part.fields for section in sections for part in (section, section.section("quantization")))
    return {name: value for fields in given for name, value in fields.items() if value is not None}


def load(model: str) -> Config:
    """`model` is a config.json, the folder that holds one, or a Hugging Face id."""
    outer = read(path := locate(model))
    # A multimodal model keeps its language model's sizes inside, and usually its quantisation outside.
    inner = outer.section("text_config").fields
    config = Config(outer.origin, outer.fields | {name: value for name, value in inner.items() if value is not None})
    return Config(config.origin, config.fields | {"quantization_config": _quantisation(config, path)})
