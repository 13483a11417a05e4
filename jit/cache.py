"""The disk cache: ROOT/ARCH/FOLDER/NAME.KEY.cubin, with its source beside it.

An entry ends with a seal: the format's version and a digest of its key and contents. So one that is cut short,
altered or renamed is a miss, and reading needs no lock. ELF readers such as nvdisasm ignore the seal.
"""

import hashlib
import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

FORMAT = b"sm12x_gemm cache 1"
MAX_ENTRY_BYTES = 64 << 20
# Far above any compile. Past it the holder is taken to be stopped, and the waiter does the work itself.
LOCK_SECONDS = 60.0

_OUR_FILE = re.compile(r"[\w-]+\.sm12x-[0-9a-f]{32}\.(cubin|cu|record|lock|[0-9a-f]{32}\.tmp)")


def _widen(path: Path, mode: int) -> None:
    """Gives back what the umask took. Some file systems have no modes."""
    with suppress(PermissionError):
        path.chmod(path.stat().st_mode | mode)


def _copy_permissions(old: Path, new: Path) -> None:
    try:
        before = old.stat()
    except FileNotFoundError:
        return _widen(new, 0o644)
    # Only root may give a file away, but any member may keep its group. Some file systems have neither.
    for owners in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, *owners)
    with suppress(PermissionError):
        new.chmod(stat.S_IMODE(before.st_mode))


def make_folders(folder: Path) -> None:
    """Like mkdir -p, but other users can read each new level and not write to it, whatever the umask."""
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(0o755, exist_ok=True)
            _widen(level, 0o755)


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, which keeps the old one's mode and owners.

    Others may read a file that is new, since an image is often built and run by two users.
    """
    make_folders(path.parent)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        _copy_permissions(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(lock: Path) -> Iterator[None]:
    """Holds the lock file. Each write is atomic without it, so a lock that cannot be had is skipped."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the second: a file system without flock
            make_folders(lock.parent)
            stack.enter_context(filelock.FileLock(lock, LOCK_SECONDS, mode=0o644))
        yield


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path

    @staticmethod
    def of(folder: Path, name: str, suffix: str, *identity: object) -> "Entry":
        """The entry for all that determines its contents."""
        key = hashlib.sha256(FORMAT + repr(identity).encode()).hexdigest()[:32]
        return Entry(folder / f"{name}.sm12x-{key}{suffix}")

    def _seal(self, data: bytes) -> bytes:
        return FORMAT + hashlib.sha256(self.path.name.encode() + data).digest()

    def read(self) -> bytes | None:
        """The contents, or None if they are missing, unreadable or damaged."""
        try:
            with self.path.open("rb") as file:
                sealed = file.read(MAX_ENTRY_BYTES)
        except OSError:
            return None
        data = sealed[: -len(self._seal(b""))]
        return data if sealed == data + self._seal(data) else None

    def write(self, data: bytes) -> None:
        write_atomically(self.path, data + self._seal(data))

    def locked(self) -> AbstractContextManager[None]:
        """Keeps others from doing the same work."""
        return locked(self.path.with_suffix(".lock"))


def files(root: Path) -> list[Path]:
    """The files that this module wrote under `root`, and no others. Links to folders are not followed."""
    archs = [arch for arch in root.glob("sm_*") if not arch.is_symlink()]
    walks = (step for arch in archs for step in os.walk(arch))
    return sorted(Path(folder, name) for folder, _, names in walks for name in names if _OUR_FILE.fullmatch(name))


def clear(root: Path) -> list[Path]:
    """Removes and returns `files(root)`. The folders that this leaves empty go too."""
    ours = files(root)
    for path in ours:
        path.unlink(missing_ok=True)
    for folder in sorted({root / level for path in ours for level in path.relative_to(root).parents} - {root})[::-1]:
        with suppress(OSError):
            folder.rmdir()
    return ours
