"""A JSON file of results that were measured on cards. The tuning file and the calibration file are the two."""

import json
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from ..base.environment import PREFIX, environment
from ..jit.cache import locked, write_atomically
from . import build, stored

VERSION = 1


class Result(Protocol):
    @property
    def key(self) -> Hashable:
        """A file keeps only the last of the results that have one key."""

    @property
    def subject(self) -> Hashable:
        """What calls look the result up by. Several results may share a subject."""

    def to_json(self) -> dict[str, Any]: ...


Entry = TypeVar("Entry", bound=Result)


@dataclass(frozen=True)
class ResultsFile(Generic[Entry]):
    """The format of such a file, and the one that calls read. Every method raises ValueError for a damaged file."""

    name: Literal["tuning", "calibration"]  # also the name of its variable and of its default file
    entry_name: str  # the file's list has the plural as its key
    state_without: str  # how the library runs without the file, for the warning
    from_json: Callable[[object], Entry]
    most_entries: int = stored.MAX_SIZE

    @property
    def named_path(self) -> Path | None:
        """The path that the user has given in the file's variable, if any."""
        named: Path | None = getattr(environment(), self.name)
        return named

    def path(self) -> Path | None:
        """The file that calls read. There is none for a user who has no home and has named no path."""
        folder = build.cache_dir()
        return self.named_path or (folder / f"{self.name}.json" if folder else None)

    def _parse(self, text: str, file: Path) -> list[Entry]:
        content, where, listed = stored.parse_object(text, file), str(file), f"{self.entry_name}s"
        try:
            stored.check_version(content, VERSION, f"a {self.name} file")
            if not isinstance(entries := content.get(listed), list):
                raise ValueError(f'"{listed}" is {stored.show(entries)}, but must be a list')
            if len(entries) > self.most_entries:
                raise ValueError(f"there are {len(entries)} {listed}, but there may be at most {self.most_entries}")
            found = {}
            for number, entry in enumerate(entries, 1):
                where = f"{file}, {self.entry_name} {number}"
                result = self.from_json(entry)
                found[result.key] = result
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        return list(found.values())

    def read(self, file: Path) -> list[Entry]:
        return self._parse(stored.read_text(file), file)

    def update(self, file: Path, new: Iterable[Entry] = (), dropped: Iterable[Hashable] = ()) -> None:
        """Removes the results with the `dropped` keys and adds the `new` ones. Other runs may share the file."""
        file = file.resolve()
        with locked(file.with_name(f"{file.name}.lock")):
            held = {each.key: each for each in (self.read(file) if file.exists() else ())}
            for key in dropped:
                held.pop(key, None)
            held |= {each.key: each for each in new}
            lines = ",\n".join(json.dumps(each.to_json()) for each in held.values())
            text = f'{{"version": {VERSION}, "{self.entry_name}s": [\n{lines}\n]}}\n'
            self._parse(text, file)  # a file that cannot be read back would cost the other cards their results
            write_atomically(file, text.encode())
        _read_once.cache_clear()

    def in_force(self) -> dict[Hashable, list[Entry]]:
        """The results in the file that calls read, by subject."""
        return _read_once(self, self.path(), self.named_path is not None)


@lru_cache(maxsize=2)
def _read_once(kind: ResultsFile[Any], file: Path | None, is_named: bool) -> dict[Hashable, list[Any]]:
    """A file that the user named must be sound. The default one is like the cache: damage must not stop a server."""
    by_subject: dict[Hashable, list[Any]] = {}
    try:
        for result in kind.read(file) if file and (is_named or file.exists()) else ():
            by_subject.setdefault(result.subject, []).append(result)
    except (ValueError, OSError) as error:
        if is_named:
            raise ValueError(f"{PREFIX}{kind.name.upper()}: {error}") from None
        warnings.warn(f"sm12x_gemm is running {kind.state_without}: {error}", stacklevel=1)
    return by_subject
