"""Problems to and from JSON. Files come from other machines and from editors, so every field is checked."""

import json
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from .problem import Problem

MAX_FILE_BYTES = 16 << 20
MAX_SIZE = 2**31 - 1


def show(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, so it is not the JSON file expected")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not JSON text: byte {error.start} is not valid {error.encoding}") from None


def parse_object(text: str, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, but is {show(value)}")
    return value


def check_version(record: dict[str, Any], version: int, what: str) -> None:
    if "version" not in record:
        raise ValueError(f'there is no "version", so this is not {what}')
    if record["version"] != version:
        raise ValueError(
            f"the version is {show(record['version'])}, but this release reads {what} of version {version}"
        )


def decode(kind: Any, value: Any, name: str) -> Any:
    """`value` as a `kind`: a bool, a size, a Literal, or a dataclass or tuple of those, which may be optional."""
    if type(None) in get_args(kind):
        return None if value is None else decode(get_args(kind)[0], value, name)
    if get_origin(kind) is tuple:
        if not isinstance(value, (list, tuple)):
            raise ValueError(f"{name} is {show(value)}, but must be a list")
        return tuple(decode(get_args(kind)[0], item, name) for item in value)
    if isinstance(kind, type) and is_dataclass(kind):
        types = {field.name: field.type for field in fields(kind)}
        if not isinstance(value, dict):
            raise ValueError(f"{name} is {show(value)}, but must be an object")
        if unknown := sorted(value.keys() - types):
            raise ValueError(f"{name} has the unknown field {show(unknown[0])}. Its fields are: {', '.join(types)}")
        decoded = {key: decode(types[key], item, key) for key, item in value.items()}
        try:
            return kind(**decoded)
        except TypeError:
            raise ValueError(f"{name} lacks {next(key for key in types if key not in value)}") from None
    if get_origin(kind) is Literal:
        valid, allowed = value in get_args(kind), f"one of {', '.join(map(str, get_args(kind)))}"
    elif kind is bool:
        valid, allowed = type(value) is bool, "true or false"
    else:
        valid, allowed = type(value) is int and 0 <= value <= MAX_SIZE, f"a whole number from 0 to {MAX_SIZE}"
    if not valid:
        raise ValueError(f"{name} is {show(value)}, but must be {allowed}")
    return value


def is_stored_as(value: Any, stored: Any) -> bool:
    """Whether `stored` is the JSON of `value`, as this release writes it or as one did that lacked some fields.

    A field that the file lacks must have its default, since that is what the field's absence meant.
    """
    if not is_dataclass(value):
        return bool(stored == (list(value) if isinstance(value, tuple) else value))
    if not isinstance(stored, dict) or stored.keys() - {field.name for field in fields(value)}:
        return False
    return all(
        is_stored_as(getattr(value, field.name), stored[field.name])
        if field.name in stored
        else getattr(value, field.name) == field.default
        for field in fields(value)
    )


def problem_to_json(problem: Problem) -> dict[str, Any]:
    return {"kind": problem.kind, **asdict(problem)}


def problem_from_json(value: object) -> Problem:
    kinds = Problem.kinds
    if not isinstance(value, dict) or value.get("kind") not in list(kinds):
        raise ValueError(f'problem is {show(value)}, but must be an object whose "kind" is one of {", ".join(kinds)}')
    problem: Problem = decode(kinds[value["kind"]], {key: value[key] for key in value if key != "kind"}, "problem")
    return problem
